#!/bin/sh
# The images' install steps, in /src: small, then perhaps cpu or cuda, and last code.
set -eu
cd "$(dirname "$0")"
install() { python -m pip install --constraint constraints.txt "$@"; }

case "$1" in
small) # all that FedGen needs but Ray and PyTorch
    python - > requirements.txt <<'END'
import tomllib
with open("pyproject.toml", "rb") as file:
    for line in tomllib.load(file)["project"]["dependencies"]:
        if not line.startswith("ray"):
            print(line)
END
    install --requirement requirements.txt
    ;;
cpu)
    install 'flwr[simulation]'
    # uv comes with Flower, and finds the builds of PyTorch that have no CUDA libraries.
    python -m uv pip install --no-cache --constraint constraints.txt --torch-backend cpu torch torchvision
    ;;
cuda) install 'flwr[simulation]' torch torchvision ;;
code)
    python -m pip install --no-deps .
    # Nothing may be missing but Ray, which the small images leave out.
    if python -m pip check | grep -v -e ' requires ray,' -e '^No broken'; then exit 1; fi
    fedgen --version
    ;;
*) echo "Give small, cpu, cuda or code." >&2 && exit 2 ;;
esac
