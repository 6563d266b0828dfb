# Add this after compose.ray.yaml, with a second -f, on each machine that has GPUs.
x-gpus: &gpus
  image: fedgen-site-cuda
  build: { target: site-cuda }
  deploy:
    resources:
      reservations:
        devices:
          - { driver: nvidia, count: all, capabilities: [gpu] }

services:
  head: *gpus
  worker: *gpus
