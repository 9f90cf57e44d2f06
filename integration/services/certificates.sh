#!/usr/bin/env bash
# Makes a private authority in a folder, and one certificate for 127.0.0.1 that the servers share.
set -euo pipefail
mkdir -p "$1"
cd "$1"
[ ! -e server.pem ] || exit 0

new=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 3650)
"${new[@]}" -subj '/CN=Onceward test authority' -keyout ca.key -out ca.pem 2>openssl.log
"${new[@]}" -subj /CN=127.0.0.1 -CA ca.pem -CAkey ca.key -keyout server.key -out server.crt \
  -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE 2>>openssl.log
rm ca.key
cat server.key server.crt >server.pem
# Each server runs as another user.
chmod 644 server.*
