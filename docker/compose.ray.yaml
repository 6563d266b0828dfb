# A Ray cluster, for a simulation that outgrows one machine: `up head` on one machine, and
# `up worker` on each of the others. Ray runs whatever reaches its ports: use a trusted network.
name: fedgen-ray

x-node: &node
  image: fedgen-${FEDGEN_TARGET:-site}
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: ${FEDGEN_TARGET:-site}
    args: { BASE_IMAGE: "${FEDGEN_BASE_IMAGE:-python:3.11.9-slim-bookworm}" }
  network_mode: host
  user: ${FEDGEN_USER:?export FEDGEN_USER=$$(id -u):$$(id -g)}
  restart: unless-stopped
  init: true
  ipc: host # Ray sizes its store by the machine's memory, so it needs the machine's /dev/shm
  environment:
    RAY_ADDRESS: ${FEDGEN_HEAD:?the head's address}:${FEDGEN_RAY_PORT:-6379}
    FEDGEN_DATA_DIR: /data
    FEDGEN_OUTPUT_DIR: /results
  volumes:
    - ${FEDGEN_DATA:?a folder of data sets, the same on every machine}:/data:ro
    - ${FEDGEN_RESULTS:?a folder for results}:/results
    - cache:/cache
  healthcheck:
    test: [CMD, ray, health-check]
    interval: 30s
    start_period: 60s

services:
  head:
    <<: *node
    command:
      - ray
      - start
      - --head
      - --node-ip-address=${FEDGEN_HEAD:?}
      - --port=${FEDGEN_RAY_PORT:-6379}
      - --include-dashboard=false
      - --disable-usage-stats
      - --block

  worker:
    <<: *node
    command:
      - ray
      - start
      - --address=${FEDGEN_HEAD:?}:${FEDGEN_RAY_PORT:-6379}
      - --node-ip-address=${FEDGEN_ADDRESS:?this machine's address}
      - --disable-usage-stats
      - --block

volumes:
  cache:
