# A server on the first GPU, and on the second a trainer that keeps improving its head.
# From the repository's root:
#   RENDER_GID=$(stat -c %g /dev/dri/renderD128) docker compose -f deploy/compose.learning.yaml up --build
name: draftgate

x-on-a-gpu: &on-a-gpu
  build: {context: .., dockerfile: docker/Dockerfile}
  devices: [/dev/kfd, /dev/dri]
  group_add: ["${RENDER_GID:?set it to the output of stat -c %g /dev/dri/renderD128}"]
  shm_size: 16gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes:
    - ./examples/learning.yaml:/etc/draftgate/config.yaml:ro
    - cache:/cache
  restart: unless-stopped

services:
  draftgate:
    <<: *on-a-gpu
    command: [--config, /etc/draftgate/config.yaml]
    stop_grace_period: 45s    # the drain, then the engines' stop
    environment: [HF_TOKEN, DRAFTGATE_API_KEY, DRAFTGATE_ADMIN_KEY, HIP_VISIBLE_DEVICES=0]
    ports: ["127.0.0.1:8000:8000"]

  trainer:
    <<: *on-a-gpu
    command: [train, --config, /etc/draftgate/config.yaml, --prompts, /cache/traffic,
              --publish, /cache/revisions, --every, 6h, --minutes, "30"]
    environment: [HF_TOKEN, HIP_VISIBLE_DEVICES=1]
    healthcheck: {disable: true}    # the image's asks a server

volumes:
  cache:
