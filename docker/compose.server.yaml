# The server's machine. Its services use the host's network, so that the SuperLink can listen on
# loopback alone and the proxy is the only way in.
name: fedgen-server

x-service: &service
  network_mode: host
  user: ${FEDGEN_USER:?export FEDGEN_USER=$$(id -u):$$(id -g)}
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-flower: &flower
  <<: *service
  image: fedgen-server
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: server
    args: { BASE_IMAGE: "${FEDGEN_BASE_IMAGE:-python:3.11.9-slim-bookworm}" }
  environment:
    FEDGEN_HEALTH_PORT: ${FEDGEN_CONTROL_PORT:?}
    FEDGEN_OUTPUT_DIR: /results
    no_proxy: 127.0.0.1  # Docker can hand its own proxy to containers

services:
  superlink:
    <<: *flower
    command:
      - flower-superlink
      - --host=127.0.0.1
      - --port=${FEDGEN_CONTROL_PORT:?}
      - --database=/state/state.db
      - --isolation=process
      - --enable-supernode-auth
      - --ssl-ca-certfile=/secrets/ca.crt
      - --ssl-certfile=/secrets/server.pem
      - --ssl-keyfile=/secrets/server.key
      - --disable-runtime-dependency-installation
    volumes:
      - ${FEDGEN_FOLDER:?}/server:/secrets:ro
      - ${FEDGEN_FOLDER:?}/state:/state

  # Runs the ServerApps. Being a service of its own, a study outlives a restart of the SuperLink.
  studies:
    <<: *flower
    command:
      - flower-superexec
      - --runtime-api-address=127.0.0.1:${FEDGEN_CONTROL_PORT:?}
      - --root-certificates=/secrets/ca.crt
    volumes:
      - ${FEDGEN_FOLDER:?}/server/ca.crt:/secrets/ca.crt:ro
      - ${FEDGEN_FOLDER:?}/results:/results
    depends_on:
      superlink: { condition: service_healthy }

  proxy:
    <<: *service
    image: ${FEDGEN_PROXY_IMAGE:-nginx:1.28.0-alpine}
    entrypoint: []
    command: [nginx, -e, stderr, -p, /scratch, -c, /secrets/nginx.conf]
    volumes:
      - ${FEDGEN_FOLDER:?}/server:/secrets:ro
    tmpfs: ["/scratch:mode=1777"]
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "${FEDGEN_PORT:?}"]
      interval: 10s
