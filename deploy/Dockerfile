# One image for the coordinator and the owners. From the repository's root:
#   docker build -f deploy/Dockerfile -t ucda .
#   docker build -f deploy/Dockerfile -t ucda:cuda --build-arg DEVICE=cuda .
FROM python:3.14-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch brings the CUDA libraries with it, so a CUDA image needs only the host's driver.
ARG DEVICE=cpu
COPY . /usr/src/ucda
RUN cd /usr/src/ucda \
    && case "$DEVICE" in cpu) backend=--torch-backend=cpu ;; cuda) backend= ;; *) echo "DEVICE is cpu or cuda"; exit 1 ;; esac \
    && pip install --no-cache-dir --constraint deploy/constraints.txt uv \
    && uv pip install --system --no-cache --compile-bytecode $backend --constraint deploy/constraints.txt ".[all]"

# A new volume takes its owner from the directory that it is mounted on.
RUN useradd --uid 10001 --user-group --home-dir /srv/ucda/own ucda \
    && install -d -o ucda -g ucda /srv/ucda/own /srv/ucda/shipped \
       /srv/ucda/mail/daylight /srv/ucda/mail/dusk /srv/ucda/mail/fog
USER 10001:10001
WORKDIR /srv/ucda/own
CMD ["ucda", "--help"]
