# Add this after compose.site.yaml, with a second -f, to give a site its GPUs.
services:
  site:
    image: fedgen-site-cuda
    build: { target: site-cuda }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }
