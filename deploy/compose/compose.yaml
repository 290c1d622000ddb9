# A local SQS on ElasticMQ's port. Any access key is accepted, so the ports are published on loopback only.
services:
  sqs:
    build: ../..
    environment:
      PORT: "9324"
      # For `docker compose exec sqs siding …`.
      SIDING_URL: http://127.0.0.1:9324
      SIDING_CONFIG: /etc/siding.toml
      SIDING_ALLOW_ANONYMOUS: "true"
    ports:
      - 127.0.0.1:9324:9324
      - 127.0.0.1:5672:5672
    volumes:
      - ./siding.toml:/etc/siding.toml:ro
      - queues:/data

volumes:
  queues:
