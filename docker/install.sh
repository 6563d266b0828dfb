#!/bin/sh
# The images' install steps, in /src: small, then perhaps whole and cpu or cuda, and last code.
set -eu
cd "$(dirname "$0")"
install() { python -m pip install --constraint constraints.txt "$@"; }
dependencies() {
    python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')"
}
# Simulations and reports need these, and a site never imports them.
NOT_AT_A_SITE='ray|flwr-datasets|matplotlib|scikit-learn|uv'

case "$1" in
small)
    dependencies | grep -v -E "^($NOT_AT_A_SITE)" > requirements.txt
    install --requirement requirements.txt
    python -m pip uninstall --yes uv
    cd "$(python -c 'import site; print(site.getsitepackages()[0])')"
    find pandas scipy numba pyarrow -type d -name tests -prune -exec rm -r {} +
    # Arrow loads its clients for Flight and for cloud storage only if they are there.
    rm -rf pyarrow/include pyarrow/*flight*.so* pyarrow/*s3*.so* pyarrow/*gcs*.so* pyarrow/*azure*.so*
    ;;
whole)
    dependencies | grep -v '^ray' > requirements.txt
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
    if python -m pip check | grep -v -E -e " requires ($NOT_AT_A_SITE)," -e '^No broken'; then exit 1; fi
    fedgen --version
    ;;
*) echo "Give small, whole, cpu, cuda or code." >&2 && exit 2 ;;
esac
