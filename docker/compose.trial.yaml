# The server and three sites on one machine, as `fedgen deploy trial` starts them. FEDGEN_DATA is a
# folder with a CSV file named after each site. The sites share the server's loopback, so they are
# not kept from its control routes as real sites are.
name: fedgen-trial

include: [compose.server.yaml]

x-site: &site
  image: fedgen-${FEDGEN_TARGET:-site}
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: ${FEDGEN_TARGET:-site}
    args: { BASE_IMAGE: "${FEDGEN_BASE_IMAGE:-python:3.11.9-slim-bookworm}" }
  network_mode: host
  user: ${FEDGEN_USER:?}
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  depends_on: [proxy]
  command: [fedgen, deploy, site, --folder=/secrets, --data=/data/rows, --records=/records]
  environment: { no_proxy: 127.0.0.1 }
  healthcheck: { disable: true }

services:
  site-1:
    <<: *site
    volumes:
      - ${FEDGEN_FOLDER:?}/sites/${FEDGEN_SITE_1:?}:/secrets:ro
      - ${FEDGEN_FOLDER:?}/sites/${FEDGEN_SITE_1:?}/records:/records
      - ${FEDGEN_DATA:?}/${FEDGEN_SITE_1:?}.csv:/data/rows:ro

  site-2:
    <<: *site
    volumes:
      - ${FEDGEN_FOLDER:?}/sites/${FEDGEN_SITE_2:?}:/secrets:ro
      - ${FEDGEN_FOLDER:?}/sites/${FEDGEN_SITE_2:?}/records:/records
      - ${FEDGEN_DATA:?}/${FEDGEN_SITE_2:?}.csv:/data/rows:ro

  site-3:
    <<: *site
    volumes:
      - ${FEDGEN_FOLDER:?}/sites/${FEDGEN_SITE_3:?}:/secrets:ro
      - ${FEDGEN_FOLDER:?}/sites/${FEDGEN_SITE_3:?}/records:/records
      - ${FEDGEN_DATA:?}/${FEDGEN_SITE_3:?}.csv:/data/rows:ro
