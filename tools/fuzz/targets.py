"""The parsers that are fuzzed, and the inputs from which each fuzzer starts."""

import gzip
from typing import NamedTuple


class Target(NamedTuple):
    parsers: list[str]  # The files whose lines the fuzzer must reach.
    seeds: list[bytes]
    words: str  # Spliced into inputs. Separated by spaces.
    other_sources: tuple[str, ...] = ()  # What C++ parsers need in order to link.

    @property
    def is_native(self) -> bool:
        return self.parsers[0].endswith(".cpp")


_HEADER = (
    b'{"__metadata__":{"format":"pt"},"x":{"dtype":"F32","shape":[1,1],"data_offsets":[0,4]},'
    b'"y":{"dtype":"BF16","shape":[2],"data_offsets":[4,8]}}'
)
_TILES = b'{"BLOCK_SIZE_M":16,"BLOCK_SIZE_N":32,"BLOCK_SIZE_K":64,"GROUP_SIZE_M":1,"num_stages":2}'
_NUMBERS = "-1 1e9 4294967296 9223372036854775807 18446744073709551615"
_JSON = f"{_NUMBERS} null true [] {{}} \\u0000 \\ud83d éééééééééééééééé"
_CHAT = b'{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": 4}]}\n'

TARGETS = {
    "safetensors": Target(
        ["src/model/files/safetensors.cpp"],
        [
            b"F" + len(_HEADER).to_bytes(8, "little") + _HEADER + b"12345678",
            b"H" + _HEADER,
            b"H" + _HEADER.replace(b"x", "é".encode() * 1000).replace(b"F32", b"F7"),
            b"H" + _HEADER.replace(b"[2]", str([2] * 40).encode()),
            b'I{"metadata":{"total_size":2},"weight_map":{"x":"a","y":"b"}}',
        ],
        f"{_JSON} U8 I64 F8_E4M3 __metadata__ ../ ./ version https://git-lfs",
        ("src/core/files.cpp",),
    ),
    "tuned_configs": Target(
        ["src/ops/tuning/tile_table.cpp", "src/ops/tuning/inspect.cpp"],
        [
            b'E=8,N=24,device_name=Some_CPU.json\n{"1":%b,"64":%b}' % (_TILES, _TILES),
            b"E=1,N=2,device_name=NVIDIA_H100,dtype=fp8_w8a8,block_shape=[128,128].json\n"
            b'{"triton_version":"3.4.0","2":{"kpack":2}}',
            b'any.json\n{"1":{"%b":1.5}}' % ("é".encode() * 31),
        ],
        f"{_JSON} ,dtype=bf16 ,dtype=float32 ,block_shape=[1,32] ,backend=x H200",
        (
            "src/core/files.cpp",
            "src/core/processor.cpp",
            "src/ops/tuning/look_up.cpp",
        ),
    ),
    "gates": Target(
        ["python/samestep/_logs/gates.py"],
        [
            b'0 < mean(data["r"], -3, -1, ignore_top_p=0.5) <= 2 ** 3 // 2',
            b'"nan" not in data or not abs(data["r"]["2"] % 2) > len(data["none"])',
            b'median(data["inf"], range_start=1) != -max(data["r"]) and min(data["nan"])',
            b'ratio_above(series=data["r"], threshold=1) == 1 / 4',
        ],
        f'{_NUMBERS} 1e999 data ["r"] ["inf"] ["nan"] ["none"] ["1"] mean( max( len( not in ** f"',
    ),
    "tool_calls": Target(
        [
            f"python/samestep/_text/replies/{name}.py"
            for name in ("calls", "reader", "schemas", "scanner")
        ],
        [
            b'65<think>Hm.</think> So <tool_call>{"name": "f", "arguments": {"n": 1}}</tool_call>',
            b'03<tool_call>{"name": "f", "arguments": "{}"}',
            b"17<tool_call><function=f><parameter=n>\n2.0\n</parameter><parameter=x>None"
            b"<parameter=o>[1]</function></tool_call>",
            b'22<TOOLCALL>[{"name": "f"}, {"name": "g", "arguments": {}}]</TOOLCALL> ',
        ],
        f"{_JSON} 1e999 NaN <think> </think> <tool_call> </tool_call> <TOOLCALL> </TOOLCALL> "
        "<function=f> </function> <parameter=x> </parameter>",
    ),
    "rows": Target(
        [
            f"python/samestep/_data/{name}.py"
            for name in ("json_rows", "table_rows", "table_header", "table_filter")
        ],
        [
            b'cTitle\r\n\r\nQuestion;Answer\r\n"a;""b""";2,5\r\n',
            b"cPrompt\nprompt,answer\na,1\n# Note\nanswer,prompt\n2,b\n---\n3,Total\n",
            b"c# id, prompt\nid,prompt,answer\n1,a,2\nTotal,,2\n\nExported by,Ann\n",
            b"ctext,kind\na,question\n",
            b"t" + "input\toutput\nq\t4\n".encode("utf-16"),
            b'j[{"input": "q", "output": 4},\n {"prompt": 1, "answer": "a", "more": [{}]}]',
            b"l" + _CHAT,
            b'l{"conversations": [{"from": "human", "value": "q"}], "answer": 1}',
            b"l" + gzip.compress(_CHAT, mtime=0),
        ],
        f'{_JSON} NaN \ufeff "role" "content" "system" "text" input answer',
    ),
}
