r"""The math checker. It scores 1 if a completion's final answer equals the reference.

1. turns.py removes thoughts and tool calls. A reply that is cut off inside a thought scores 0.
2. final_answer.py takes the last marked answer: \boxed{8}, <answer>8</answer>, "#### 8", "The
   answer is 8", or a correction such as "Wait, it's 8". With no mark, it takes the last bold value,
   or else the last value. "5 or 8" is a list, and so equals neither number.
3. notation.py rewrites both answers as LaTeX. Units are dropped, not converted: 5 cm equals 5 m.
4. labels.py compares times, dates and numerals in a base. equality.py compares the rest with
   math-verify: 0.333333 equals 1/3 because it has six digits, and 0.333 does not.

A failure or a timeout of math-verify raises, because a 0 would teach the model that it was wrong.
"""
