# A cluster of two groups. Put REDIS_PASSWORD and FLOWER_PASSWORD in .env, then: docker compose up
name: headrace

x-part: &part
  build: .
  restart: unless-stopped
  init: true
  stop_grace_period: 20s
  depends_on:
    redis:
      condition: service_healthy
  environment: &environment
    HEADRACE_REDIS_URL: redis://:${REDIS_PASSWORD:?set it, to letters and digits}@redis:6379/0

x-check: &check
  interval: 15s
  timeout: 10s
  start_period: 30s

x-worker: &worker
  <<: *part
  healthcheck:
    <<: *check
    test: [CMD, headrace, health, worker]

services:
  redis:
    image: redis:7.4
    restart: unless-stopped
    command:
      [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --rdbcompression, "no",
       --requirepass, "${REDIS_PASSWORD:?}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?}
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *check
      interval: 2s
      test: [CMD, redis-cli, -e, ping]

  group0:
    <<: *worker
    command: [worker, --group, "0"]
    volumes: ["lake:/srv/headrace/lake", "group0:/var/lib/headrace"]

  group1:
    <<: *worker
    command: [worker, --group, "1"]
    volumes: ["lake:/srv/headrace/lake", "group1:/var/lib/headrace"]

  maintenance:
    <<: *worker
    command: [worker, --maintenance]
    volumes: ["lake:/srv/headrace/lake"]

  beat:
    <<: *part
    command: [beat]
    volumes:
      - lake:/srv/headrace/lake
      - ./examples/cluster/headrace.toml:/srv/headrace/headrace.toml:ro
    healthcheck:
      <<: *check
      test: [CMD, headrace, health, beat]

  flower:
    <<: *part
    command: [flower, --address, 0.0.0.0, --port, "5555"]
    environment:
      <<: *environment
      HEADRACE_FLOWER_PASSWORD: ${FLOWER_PASSWORD:?set it}
    ports: ["127.0.0.1:5555:5555"]
    healthcheck:
      <<: *check
      test: [CMD, headrace, health, flower]

volumes:
  redis:
  lake:
  group0:
  group1:
