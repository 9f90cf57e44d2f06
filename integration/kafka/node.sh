#!/usr/bin/env bash
# For a test that runs a cluster of its own. "install" prepares; "run FILE" becomes the node that FILE sets up.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=integration/services/install.sh
. "$here/../services/install.sh"

jars=$home/programs/kafka-$kafka_version
java=(java -Xmx400m -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -cp "$jars/lib/*:$jars/classes")
case ${1:-} in
  install)
    install_jars "$here/../services/kafka-pom.xml" "$jars" "-Dkafka.version=$kafka_version"
    [ "$jars/classes/SizePolicy.class" -nt "$here/SizePolicy.java" ] ||
      javac -proc:none -cp "$jars/lib/*" -d "$jars/classes" "$here/SizePolicy.java"
    ;;
  run)
    "${java[@]}" kafka.tools.StorageTool format --ignore-formatted -t b25jZXdhcmQtb3duLXRlcw -c "$2"
    exec "${java[@]}" kafka.Kafka "$2"
    ;;
  *) fail "usage: $0 install | run FILE" ;;
esac
