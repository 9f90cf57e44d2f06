# The servers for the examples and tests, on loopback only. `make services` starts them.
name: onceward

services:
  kafka:
    image: apache/kafka:4.1.0
    ports: ["127.0.0.1:17092:17092", "127.0.0.1:17094:17094"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:17093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: CLIENT
      # Clients of RELAYED are sent to 17095, where a test's relay can cut their connections.
      KAFKA_LISTENERS: CLIENT://:17092,CONTROLLER://:17093,RELAYED://:17094
      KAFKA_ADVERTISED_LISTENERS: CLIENT://127.0.0.1:17092,RELAYED://127.0.0.1:17095
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: CLIENT:PLAINTEXT,CONTROLLER:PLAINTEXT,RELAYED:PLAINTEXT
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_TRANSACTION_STATE_LOG_NUM_PARTITIONS: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_GROUP_CONSUMER_SESSION_TIMEOUT_MS: 8000
      KAFKA_GROUP_CONSUMER_MIN_SESSION_TIMEOUT_MS: 8000
      KAFKA_GROUP_CONSUMER_HEARTBEAT_INTERVAL_MS: 1000
      KAFKA_GROUP_CONSUMER_MIN_HEARTBEAT_INTERVAL_MS: 1000
    healthcheck:
      test: /opt/kafka/bin/kafka-broker-api-versions.sh --bootstrap-server 127.0.0.1:17092
      interval: 3s
      retries: 40

  rabbitmq:
    image: rabbitmq:4.2
    hostname: rabbitmq
    ports: ["127.0.0.1:17672:5672"]
    healthcheck:
      # As root, the check could create the Erlang cookie with the wrong owner.
      test: gosu rabbitmq rabbitmq-diagnostics -q check_port_connectivity
      interval: 3s
      retries: 40

  rocketmq:
    image: apache/rocketmq:5.5.0
    ports:
      - 127.0.0.1:17876:17876
      - 127.0.0.1:17811:17811
      - 127.0.0.1:17881:17881
      - 127.0.0.1:17883:17883
    volumes: ["./integration/services:/services:ro"]
    # One container, so that every part reaches the others at the address that clients use.
    command: [bash, -c, "data=/tmp home=/tmp && . /services/rocketmq.sh && contain_rocketmq"]
    stop_grace_period: 60s
    healthcheck:
      test: grep -q 'startup successfully' /tmp/rocketmq-proxy.log
      interval: 3s
      retries: 60

  redis:
    image: redis:8
    command: redis-server --appendonly yes --save ""
    ports: ["127.0.0.1:17379:6379"]
    healthcheck:
      test: redis-cli ping | grep PONG
      interval: 1s
      retries: 60

  postgres:
    image: postgres:18
    command: postgres -N 300
    ports: ["127.0.0.1:17432:5432"]
    environment:
      POSTGRES_PASSWORD: onceward
    healthcheck:
      test: pg_isready -h 127.0.0.1
      interval: 1s
      retries: 60

  mysql:
    image: mysql:8.4
    command: --skip-log-bin --max-connections=300
    ports: ["127.0.0.1:17306:3306"]
    environment:
      MYSQL_ALLOW_EMPTY_PASSWORD: "yes"
    healthcheck:
      test: mysqladmin ping -h 127.0.0.1
      interval: 1s
      retries: 120
