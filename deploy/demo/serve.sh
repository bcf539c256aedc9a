#!/bin/sh
# The self-signed certificate and the token are only for this demo. Use your own in production.
set -eu
umask 077
[ -e token ] || openssl rand -hex 32 > token
[ -e server.crt ] || openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 \
  -subj /CN=localhost -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -keyout server.key -out server.crt
exec ucda serve ../shipped/model --listen 0.0.0.0:50051 --certificate server.crt --key server.key --token-file token
