#!/usr/bin/env bash
# Usage: produce.sh KAFKA AMQP_URL DESTINATION BODY
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=integration/services/install.sh
. "$here/../services/install.sh"

jars=$home/programs/spring
install_jars "$here/pom.xml" "$jars"
javac -Xlint:all,-classfile,-path,-processing -Werror -cp "$jars/lib/*" -d "$jars/classes" "$here/Producer.java"
java -cp "$jars/lib/*:$jars/classes" Producer "$@"
