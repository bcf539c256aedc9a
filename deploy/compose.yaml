# The demo as a real federation. From the repository's root:
#   docker compose -f deploy/compose.yaml up --build --exit-code-from demo
# Each owner shares one network with the coordinator, and one mailbox, which stands in for e-mail.
name: ucda

x-party: &party
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      DEVICE: ${DEVICE:-cpu}
  init: true
  read_only: true
  tmpfs: [/tmp]
  shm_size: 1gb
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 30s

x-owner: &owner
  <<: *party
  restart: on-failure
  depends_on:
    coordinator: {condition: service_healthy}
  healthcheck:
    test: [CMD, ucda, node, status, node]
    interval: 15s
    start_period: 10m

x-gpu-party: &gpu-party
  <<: *party
  profiles: [gpu]
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      DEVICE: cuda
  restart: on-failure
  network_mode: bridge
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  coordinator:
    <<: *party
    restart: on-failure
    command: [sh, /usr/src/ucda/deploy/demo/coordinator.sh]
    networks: [daylight, dusk, fog]
    volumes:
      - coordinator:/srv/ucda/own
      - daylight-mail:/srv/ucda/mail/daylight
      - dusk-mail:/srv/ucda/mail/dusk
      - fog-mail:/srv/ucda/mail/fog
    healthcheck:
      test: [CMD, ucda, federation, status, fed]
      interval: 15s
      start_period: 2m

  daylight:
    <<: *owner
    command: [sh, /usr/src/ucda/deploy/demo/owner.sh, daylight]
    networks: [daylight]
    volumes: ["daylight:/srv/ucda/own", "daylight-mail:/srv/ucda/mail/daylight"]

  dusk:
    <<: *owner
    command: [sh, /usr/src/ucda/deploy/demo/owner.sh, dusk]
    networks: [dusk]
    volumes: ["dusk:/srv/ucda/own", "dusk-mail:/srv/ucda/mail/dusk"]

  fog:
    <<: *owner
    command: [sh, /usr/src/ucda/deploy/demo/owner.sh, fog]
    networks: [fog]
    volumes: ["fog:/srv/ucda/own", "fog-mail:/srv/ucda/mail/fog"]

  # The person at the coordinator's keyboard.
  demo:
    <<: *party
    command: [sh, /usr/src/ucda/deploy/demo/adapt.sh]
    network_mode: none
    depends_on:
      coordinator: {condition: service_healthy}
      daylight: {condition: service_started}
      dusk: {condition: service_started}
      fog: {condition: service_started}
    volumes:
      - coordinator:/srv/ucda/own
      - daylight-mail:/srv/ucda/mail/daylight:ro
      - dusk-mail:/srv/ucda/mail/dusk:ro
      - fog-mail:/srv/ucda/mail/fog:ro
      - shipped:/srv/ucda/shipped

  # Once the demo has ended: docker compose -f deploy/compose.yaml up --no-deps serve
  serve:
    <<: *party
    profiles: [serve]
    command: [sh, /usr/src/ucda/deploy/demo/serve.sh]
    network_mode: bridge
    ports: ["127.0.0.1:50051:50051"]
    depends_on:
      demo: {condition: service_completed_successfully}
    volumes: ["serve:/srv/ucda/own", "shipped:/srv/ucda/shipped:ro"]
    healthcheck:
      test: [CMD, python, /usr/src/ucda/deploy/demo/health.py]
      interval: 15s
      start_period: 2m

  # On a host with the NVIDIA Container Toolkit, with the directories that the guides create in these volumes:
  #   docker compose -f deploy/compose.yaml up --build gpu-federation     or gpu-node
  gpu-federation:
    <<: *gpu-party
    command: [ucda, federation, up, fed]
    ports: ["${UCDA_PORT:-8443}:${UCDA_PORT:-8443}"]
    volumes: ["gpu-federation:/srv/ucda/own"]
    healthcheck:
      test: [CMD, ucda, federation, status, fed]
      interval: 15s
      start_period: 2m

  gpu-node:
    <<: *gpu-party
    command: [ucda, node, run, node]
    volumes: ["gpu-node:/srv/ucda/own"]
    healthcheck:
      test: [CMD, ucda, node, status, node]
      interval: 15s
      start_period: 2m

networks:
  daylight: {internal: true}
  dusk: {internal: true}
  fog: {internal: true}

volumes:
  coordinator:
  daylight:
  dusk:
  fog:
  daylight-mail:
  dusk-mail:
  fog-mail:
  shipped:
  serve:
  gpu-federation:
  gpu-node:
