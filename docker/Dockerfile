# Build from the project's root: docker build -f docker/Dockerfile --target site-small .
# Dependencies come before the code, so that a change to the code reinstalls none of them.
ARG BASE_IMAGE=python:3.11.9-slim-bookworm

FROM ${BASE_IMAGE} AS small
ENV PATH=/opt/fedgen/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    HOME=/home/fedgen \
    USER=fedgen \
    FEDGEN_CACHE_DIR=/cache/rows \
    NUMBA_CACHE_DIR=/cache/numba \
    FLWR_TELEMETRY_ENABLED=0 \
    FLWR_DISABLE_UPDATE_CHECK=1 \
    RAY_USAGE_STATS_ENABLED=0
# Compose runs a container as whoever owns its secrets, so these folders are open to any user.
# Without ray_bootstrap_config.yaml, Ray asks cloud metadata addresses when it starts.
RUN useradd --uid 1000 --create-home fedgen \
    && install -d -m 1777 /home/fedgen /cache /records \
    && echo '{}' > /home/fedgen/ray_bootstrap_config.yaml \
    && python -m venv /opt/fedgen
WORKDIR /home/fedgen
COPY pyproject.toml docker/constraints.txt docker/install.sh /src/
RUN sh /src/install.sh small
HEALTHCHECK --interval=10s --start-period=60s \
    CMD ["python", "-c", "import os, socket; socket.create_connection(('127.0.0.1', int(os.environ['FEDGEN_HEALTH_PORT'])), 5)"]

FROM small AS whole
RUN sh /src/install.sh whole

FROM whole AS cpu
RUN sh /src/install.sh cpu

# PyTorch's wheels bring the CUDA libraries, and NVIDIA's container toolkit brings the driver.
FROM whole AS cuda
RUN sh /src/install.sh cuda
# PyTorch would compile some kernels as it runs, and the image has no C compiler.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TORCH_DISABLE_NATIVE_JIT=1

FROM small AS site-small
COPY . /src
RUN sh /src/install.sh code
USER fedgen
ENV FEDGEN_HEALTH_PORT=9094
CMD ["flower-supernode", "--help"]

FROM whole AS server
COPY . /src
RUN sh /src/install.sh code
USER fedgen
ENV FEDGEN_HEALTH_PORT=9093
CMD ["flower-superlink", "--help"]

FROM cpu AS site
COPY . /src
RUN sh /src/install.sh code
USER fedgen
ENV FEDGEN_HEALTH_PORT=9094
CMD ["flower-supernode", "--help"]

FROM cuda AS site-cuda
COPY . /src
RUN sh /src/install.sh code
USER fedgen
ENV FEDGEN_HEALTH_PORT=9094
CMD ["flower-supernode", "--help"]
