#!/usr/bin/env bash
# Installs NeMo Gym into FOLDER, and an environment for each server that the CONFIGs name.
# It starts neither Gym nor Ray. Usage: gym_setup.sh FOLDER CONFIG...
set -euo pipefail
folder=$(mkdir -p "$1" && cd "$1" && pwd)
shift

# gym/launch.py turns off what these two versions do by default. Read both again before a change.
packages=(nemo-gym==0.7.0 'ray[default]==2.61.0')

find_python() {
  local name
  for name in "$folder/python/bin/python" python3.13 python3.14 python3; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 13, 14))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  if ! command -v micromamba >/dev/null; then
    echo "NeMo Gym needs Python 3.13.14 or newer. Put one on the PATH, or install micromamba," \
      "which fetches one. Then run make gym again." >&2
    return 1
  fi
  micromamba create -q -y -p "$folder/python" --override-channels -c conda-forge \
    'python>=3.13.14,<3.14' >&2 && echo "$folder/python/bin/python"
}

if [ ! -x "$folder/bin/uv" ]; then
  python=$(find_python)
  "$python" -m venv "$folder"
  "$folder/bin/python" -m pip install -q uv
fi

# uv builds the servers' environments from a Python on the PATH, and passes over a virtual one.
base=$("$folder/bin/python" -c 'import sys; print(sys.base_prefix)')
export PATH="$folder/bin:$base/bin:$PATH" UV_CACHE_DIR="$folder/cache/uv" UV_PYTHON_DOWNLOADS=never
uv pip install -q --python "$folder/bin/python" "${packages[@]}"

# Gym reads a whole configuration even to install, so the policy gets placeholders.
gym env prefetch "+config_paths=[$(IFS=,; echo "$*")]" \
  "+uv_venv_dir='$folder/servers'" "+cache_dir='$folder/cache'" \
  "hydra.run.dir='$folder/cache/hydra'" \
  +policy_base_url=unused +policy_api_key=unused +policy_model_name=unused \
  ++wandb_project=null ++mlflow_tracking_uri=null >"$folder/setup.log" 2>&1 ||
  { tail -n 30 "$folder/setup.log" >&2; exit 1; }
echo "NeMo Gym is ready in $folder"
