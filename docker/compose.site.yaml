# One site. It only connects outwards, and opens no port.
name: fedgen-site

services:
  site:
    image: fedgen-${FEDGEN_TARGET:-site}
    build:
      context: ..
      dockerfile: docker/Dockerfile
      target: ${FEDGEN_TARGET:-site}
      args: { BASE_IMAGE: "${FEDGEN_BASE_IMAGE:-python:3.11.9-slim-bookworm}" }
    user: ${FEDGEN_USER:?export FEDGEN_USER=$$(id -u):$$(id -g)}
    restart: unless-stopped
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    command: [fedgen, deploy, site]
    environment:
      FEDGEN_FOLDER: /secrets
      FEDGEN_DATA: /data/rows${FEDGEN_FILE:+/${FEDGEN_FILE}}
      FEDGEN_SITE: ${FEDGEN_SITE:?}
      FEDGEN_SERVER: ${FEDGEN_SERVER:?}
      FEDGEN_ROLE: ${FEDGEN_ROLE:-train}
      FEDGEN_RECORDS: /records
      HTTPS_PROXY: ${HTTPS_PROXY:-${https_proxy:-}}
      NO_PROXY: ${NO_PROXY:-${no_proxy:-}}
    # The site touches this file whenever the server has confirmed that it is online.
    healthcheck:
      test: [CMD-SHELL, "find /records/online -mmin -1 | grep -q ."]
      interval: 10s
      start_period: 90s
    # Compose takes a relative path to start in docker/, and must not make an empty folder there.
    volumes:
      - type: bind
        source: ${FEDGEN_FOLDER:?the absolute path of the folder that this site was handed}
        target: /secrets
        read_only: true
        bind: { create_host_path: false }
      - type: bind
        source: ${FEDGEN_DATA:?the absolute path of the folder with this site's data}
        target: /data/rows
        read_only: true
        bind: { create_host_path: false }
      - cache:/cache
      - records:/records

volumes:
  cache:
  # The site's log and its key for secure sums. `down --volumes` deletes them.
  records:
