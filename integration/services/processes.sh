# shellcheck shell=bash
# Runs each server as a plain process on loopback. The ports match docker-compose.yml.

data=${home:?}/data-${versions:?}
tls=$data/tls

# Prints the id in a pid file if that process is still the one we started: ids get reused.
live_pid() {
  local pid started state since
  { read -r pid && read -r started; } 2>/dev/null <"$data/$1.pid" || return 1
  # In one look, since it can go between two.
  read -r state since < <(ps -o stat=,lstart= -p "$pid") || return 1
  [[ $since == "$started" && $state != Z* ]] || return 1
  echo "$pid"
}

record_pid() {
  printf '%s\n%s\n' "$2" "$(ps -o lstart= -p "$2")" >"$data/$1.pid"
}

# launch NAME COMMAND...: starts a server in a process group of its own, so Ctrl-C spares it.
launch() {
  local name=$1
  shift
  set -m
  "$@" </dev/null >>"$data/$name.log" 2>&1 &
  set +m
  record_pid "$name" $!
}

# await NAME CHECK...: waits until the check passes, or shows the log of a server that died.
await() {
  local name=$1 deadline=$((SECONDS + 180))
  shift
  until "$@" >/dev/null 2>&1; do
    if ! live_pid "$name" >/dev/null || [ "$SECONDS" -ge "$deadline" ]; then
      tail -n 20 "$data/$name.log" >&2
      fail "$name did not start; its log is $data/$name.log"
    fi
    sleep 0.1
  done
}

# halt NAME SIGNAL
halt() {
  local pid deadline=$((SECONDS + 60))
  pid=$(live_pid "$1") || return 0
  # It may be ending by itself.
  kill "-$2" "$pid" || ! live_pid "$1" >/dev/null
  while live_pid "$1" >/dev/null; do
    [ "$SECONDS" -lt "$deadline" ] || kill -KILL "$pid" || ! live_pid "$1" >/dev/null
    sleep 0.1
  done
}

start_kafka() {
  local jars=$home/programs/kafka-${kafka_version:?} dir=$data/kafka
  install_jars "${here:?}/kafka-pom.xml" "$jars" "-Dkafka.version=$kafka_version"
  mkdir -p "$dir"
  cat >"$dir/server.properties" <<CONFIG
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:17093
controller.listener.names=CONTROLLER
inter.broker.listener.name=CLIENT
listeners=CLIENT://127.0.0.1:17092,CONTROLLER://127.0.0.1:17093,RELAYED://127.0.0.1:17094,SECURE://127.0.0.1:17096
advertised.listeners=CLIENT://127.0.0.1:17092,RELAYED://127.0.0.1:17095,SECURE://127.0.0.1:17096
listener.security.protocol.map=CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT,RELAYED:PLAINTEXT,SECURE:SASL_SSL
sasl.enabled.mechanisms=SCRAM-SHA-256
listener.name.secure.scram-sha-256.sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required;
ssl.keystore.type=PEM
ssl.keystore.location=$tls/server.pem
log.dirs=$dir/logs
log.index.size.max.bytes=262144
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.consumer.session.timeout.ms=8000
group.consumer.min.session.timeout.ms=8000
group.consumer.heartbeat.interval.ms=1000
group.consumer.min.heartbeat.interval.ms=1000
CONFIG
  [ -e "$dir/logs/meta.properties" ] ||
    java -cp "$jars/lib/*" kafka.tools.StorageTool format -t b25jZXdhcmQtdGVzdC1pZA \
      --add-scram 'SCRAM-SHA-256=[name=onceward,password=onceward-secret]' \
      -c "$dir/server.properties" >"$dir/format.log" 2>&1 ||
    fail "Kafka's storage could not be formatted; see $dir/format.log"
  : >"$data/kafka.log"
  launch kafka java -Xmx1g -cp "$jars/lib/*" kafka.Kafka "$dir/server.properties"
  await kafka grep -q 'Kafka Server started' "$data/kafka.log"
  await kafka kafka_has_loaded_groups
  # After SIGKILL it loads its groups twice. If the loads overlap, it serves them half loaded:
  # dead members stay, and every rebalance waits for them.
  if grep -q 'Ignored load completion from __consumer_offsets' "$data/kafka.log"; then
    echo 'Kafka mixed up two loads of its groups, and is started again' >&2
    stop_kafka
    start_kafka
  fi
}

# True also if it has begun no load.
kafka_has_loaded_groups() {
  awk '!/__consumer_offsets/ { next }
    /Scheduling (un)?loading of metadata/ { is_loading = 1; epoch = "with epoch " $NF " " }
    /Finished loading of metadata/ && index($0, epoch) || /Ignored load completion/ { is_loading = 0 }
    END { exit is_loading }' "$data/kafka.log"
}

stop_kafka() { halt kafka TERM; }

start_rabbitmq() {
  mkdir -p "$data/rabbitmq"
  echo '[rabbitmq_management].' >"$data/rabbitmq/plugins"
  cat >"$data/rabbitmq/rabbitmq.conf" <<CONFIG
listeners.tcp.1 = 127.0.0.1:17672
listeners.ssl.1 = 127.0.0.1:17671
ssl_options.certfile = $tls/server.crt
ssl_options.keyfile = $tls/server.key
management.tcp.ip = 127.0.0.1
management.tcp.port = 17673
# The default from version 4, which tests exceed.
max_message_size = 16777216
CONFIG
  run_rabbitmq rabbitmq onceward 17674
}

prepare_rabbitmq() {
  # Always our own copy: a system package's launcher switches user and ignores these settings.
  install_package "rabbitmq-server=${rabbitmq_version:?}" "$home/programs/rabbitmq-server-$rabbitmq_version"
  live_pid epmd >/dev/null || launch epmd epmd -address 127.0.0.1 -port 17675
}

# run_rabbitmq NAME NODE PORT: starts the node that is set up in the folder NAME. The port is for other nodes.
run_rabbitmq() {
  local dir=$data/$1
  prepare_rabbitmq
  printf '%s\n' 'distribution.listener.interface = 127.0.0.1' 'log.console = true' 'log.file = false' >>"$dir/rabbitmq.conf"
  : >"$data/$1.log"
  # The nodes share a home, and so the secret by which they know each other.
  launch "$1" env HOME="$data/rabbitmq" LANG=C.UTF-8 ERL_EPMD_PORT=17675 \
    RABBITMQ_NODENAME="$2@localhost" RABBITMQ_DIST_PORT="$3" \
    RABBITMQ_CONFIG_FILE="$dir/rabbitmq.conf" RABBITMQ_MNESIA_BASE="$dir/mnesia" \
    RABBITMQ_LOG_BASE="$dir/log" RABBITMQ_ENABLED_PLUGINS_FILE="$dir/plugins" \
    RABBITMQ_PID_FILE="$dir/node.pid" \
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS='-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false +sbwt none +sbwtdcpu none +sbwtdio none' \
    rabbitmq-server
  await "$1" grep -q 'Server startup complete' "$data/$1.log"
  # The launcher is a shell around the real node.
  record_pid "$1" "$(cat "$dir/node.pid")"
}

stop_rabbitmq() {
  halt rabbitmq TERM
  halt epmd TERM
}

start_nats() {
  provide_nats
  : >"$data/nats.log"
  launch nats nats-server --addr 127.0.0.1 --port 17222 --jetstream --store_dir "$data/nats"
  await nats grep -q 'Server is ready' "$data/nats.log"
}

stop_nats() { halt nats TERM; }

start_sqs() {
  local jars=$home/programs/elasticmq
  install_jars "$here/elasticmq-pom.xml" "$jars"
  : >"$data/sqs.log"
  launch sqs java -Xmx1g "-Dconfig.file=$here/elasticmq.conf" -cp "$jars/lib/*" org.elasticmq.server.Main
  await sqs grep -q 'ElasticMQ server .* started' "$data/sqs.log"
}

stop_sqs() { halt sqs TERM; }

start_redis() {
  provide_redis
  mkdir -p "$data/redis"
  launch redis redis-server --bind 127.0.0.1 --port 17379 --dir "$data/redis" --appendonly yes --save '' \
    --tls-port 17380 --tls-cert-file "$tls/server.crt" --tls-key-file "$tls/server.key" --tls-auth-clients no
  await redis redis_answers
}

redis_answers() { [ "$(redis-cli -p 17379 ping)" = PONG ]; }

stop_redis() { halt redis TERM; }

# run_postgres NAME PORT SSL LOGIN
run_postgres() {
  local dir=$data/$1 as_owner=(env)
  provide_postgres
  mkdir -p "$dir"
  if [ "$(id -u)" = 0 ]; then
    chown 65534:65534 "$dir"
    as_owner=(setpriv --reuid=65534 --regid=65534 --clear-groups)
  fi
  cd "$dir" || fail "cannot enter $dir"
  if [ ! -e cluster/PG_VERSION ]; then
    echo onceward >password
    "${as_owner[@]}" initdb -D cluster -U postgres --pwfile password -A "$4" \
      -E UTF8 --no-locale >>"$data/$1.log"
    "${as_owner[@]}" install -m 600 "$tls/server.crt" "$tls/server.key" cluster
  fi
  launch "$1" "${as_owner[@]}" postgres -D cluster -h 127.0.0.1 -p "$2" -k '' -N 300 -c "ssl=$3"
  await "$1" pg_isready -h 127.0.0.1 -p "$2"
}

# Tests log in hundreds of times at once, and SCRAM is made to be slow.
start_postgres() { run_postgres postgres 17432 off md5; }

# A server of its own, since clients use TLS wherever it is offered.
start_postgres-tls() { run_postgres postgres-tls 17433 on scram-sha-256; }

# SIGTERM would wait for every client to leave.
stop_postgres() { halt postgres INT; }

stop_postgres-tls() { halt postgres-tls INT; }

start_mariadb() {
  local dir=$data/mysql
  provide_mariadb
  local settings=(--no-defaults "--user=$(id -un)" "--basedir=$home/programs/mariadb/usr" "--datadir=$dir")
  [ -e "$dir/mysql" ] || mariadb-install-db "${settings[@]}" --auth-root-authentication-method=normal \
    --skip-test-db >"$data/mysql.log" 2>&1 || fail "MariaDB could not be set up; see $data/mysql.log"
  : >"$data/mysql.log"
  launch mysql mariadbd "${settings[@]}" --bind-address=127.0.0.1 --port=17306 --socket=mysql.sock --max-connections=300 \
    --character-set-server=utf8mb4
  await mysql grep -q 'ready for connections' "$data/mysql.log"
}

start_mysql() {
  local dir=$data/mysql
  if [ "$versions" = oldest ]; then
    start_mariadb
    return
  fi
  # Always our own copy: a system's mysqld may be MariaDB, which is set up differently.
  install_package 'mysql-server>=8.4' "$home/programs/mysql-server"
  local server=(mysqld --no-defaults "--user=$(id -un)" "--datadir=$dir")
  [ -e "$dir/mysql.ibd" ] || "${server[@]}" --initialize-insecure >"$data/mysql.log" 2>&1 ||
    fail "MySQL could not be set up; see $data/mysql.log"
  : >"$data/mysql.log"
  launch mysql "${server[@]}" --bind-address=127.0.0.1 --port=17306 --mysqlx=OFF --socket=mysql.sock \
    --skip-log-bin --performance-schema=OFF --max-connections=300
  await mysql grep -q 'ready for connections' "$data/mysql.log"
}

stop_mysql() { halt mysql TERM; }

# shellcheck source=integration/services/rocketmq.sh
. "${here:?}/rocketmq.sh"
# shellcheck source=integration/services/clusters.sh
. "$here/clusters.sh"

authority() { cat "$tls/ca.pem"; }

start_servers() {
  local name pid starting=() failed=
  bash "$here/certificates.sh" "$tls" || fail "making certificates needs OpenSSL 3; see $tls/openssl.log"
  # Before both of its servers start side by side. In a subshell, since it may bring an old openssl.
  [[ $* != *postgres* ]] || (provide_postgres)
  [[ $* != *-[123]* ]] || prepare_nodes
  for name in "$@"; do
    live_pid "$name" >/dev/null && continue
    case $name in
      *-[123]) "start_${name%-?}_node" "${name##*-}" & ;;
      *) "start_$name" & ;;
    esac
    starting+=($!)
  done
  for pid in ${starting[@]+"${starting[@]}"}; do
    wait "$pid" || failed=1
  done
  [ -z "$failed" ]
}

stop_servers() {
  local name
  for name in "$@"; do
    case $name in
      *-[123]) halt "$name" KILL ;;
      *) "stop_$name" ;;
    esac
  done
}

# SIGKILL, to a server's children too. RocketMQ loses its broker first, and then the rest.
kill_servers() {
  local name pid
  for name in "$@"; do
    pid=$(live_pid "$name") || continue
    kill -STOP "$pid"
    pkill -KILL -P "$pid" || true
    halt "$name" KILL
    # Their servers would take these for signs of one that still runs.
    rm -f "$data/$name/cluster/postmaster.pid" "$data/$name/mysql.sock.lock"
  done
}

remove_servers() {
  stop_servers "$@"
  rm -rf "$data"
}
