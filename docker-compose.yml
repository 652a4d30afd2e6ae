# Postgres, RabbitMQ and the relay, for trying things out. The passwords are public: see docs/deployment.md
# for production.
name: outbox-cdc

x-outbox-cdc: &outbox-cdc
  build: .
  read_only: true
  cap_drop: [ALL]
  environment:
    OUTBOX_CDC_DATABASE_URL: postgres://postgres:postgres@postgres:5432/postgres
    OUTBOX_CDC_AMQP_URL: amqp://outbox:outbox@rabbitmq:5672

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=2GB]
    environment:
      POSTGRES_PASSWORD: postgres
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      # Over TCP: the image's first-run server listens only on its socket, and then restarts.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 30

  rabbitmq:
    image: rabbitmq:4.2-management
    # The node keeps its data under its host name.
    hostname: rabbitmq
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    configs:
      - source: rabbitmq-settings
        target: /etc/rabbitmq/conf.d/50-outbox.conf
      - source: rabbitmq-definitions
        target: /etc/rabbitmq/definitions.json

  init:
    <<: *outbox-cdc
    command: [init, --slot, orders_outbox]
    depends_on:
      postgres:
        condition: service_healthy

  relay:
    <<: *outbox-cdc
    command: [--slot, orders_outbox, --listen, "0.0.0.0:9464"]
    ports: ["127.0.0.1:9464:9464"]
    restart: unless-stopped
    # Longer than --shutdown-timeout, so that the drain is not cut short.
    stop_grace_period: 30s
    depends_on:
      init:
        condition: service_completed_successfully
      rabbitmq:
        condition: service_started

configs:
  rabbitmq-settings:
    content: |
      definitions.import_backend = local_filesystem
      definitions.local.path = /etc/rabbitmq/definitions.json
  # A message waits until some queue is bound for it, so this one takes them all.
  rabbitmq-definitions:
    content: |
      {
        "vhosts": [{"name": "/"}],
        "users": [{"name": "outbox", "password": "outbox", "tags": ["management"]}],
        "permissions": [{"user": "outbox", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}],
        "exchanges": [
          {"vhost": "/", "name": "outbox", "type": "topic", "durable": true, "auto_delete": false, "arguments": {}}
        ],
        "queues": [{"vhost": "/", "name": "orders", "durable": true, "auto_delete": false, "arguments": {}}],
        "bindings": [
          {"vhost": "/", "source": "outbox", "routing_key": "#", "destination": "orders", "destination_type": "queue",
           "arguments": {}}
        ]
      }

volumes:
  postgres:
  rabbitmq:
