name: es-acg

x-es-acg: &es-acg
  image: es-acg
  pull_policy: build
  build:
    context: ..
    dockerfile: docker/Dockerfile
  depends_on:
    elasticsearch:
      condition: service_healthy
  volumes:
    - cache:/data
  init: true
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true

services:
  # It publishes no port. Clients reach it through the service.
  elasticsearch:
    image: docker.elastic.co/elasticsearch/elasticsearch:9.5.3
    environment:
      ELASTIC_PASSWORD: &password ${ELASTIC_PASSWORD:?Choose one, and put it in docker/.env}
      ES_JAVA_OPTS: -Xms1g -Xmx1g
      discovery.type: single-node
      xpack.security.enabled: "true"
      xpack.security.http.ssl.enabled: "false"
    volumes:
      - indexes:/usr/share/elasticsearch/data
    healthcheck:
      test:
        - CMD-SHELL
        - curl -fs -u "elastic:$$ELASTIC_PASSWORD" "http://127.0.0.1:9200/_cluster/health?wait_for_status=yellow&timeout=5s"
      interval: 10s
      timeout: 10s
      start_period: 3m
    restart: unless-stopped

  # It holds no credentials: each request runs as its caller. Its health check is the image's.
  service:
    <<: *es-acg
    environment:
      ES_ACG_INDEX: &index http://elasticsearch:9200/photos
    command: [serve, --host, 0.0.0.0, --workers, "${ES_ACG_WORKERS:-1}"]
    ports:
      - 127.0.0.1:8200:8200
    stop_grace_period: 30s
    restart: unless-stopped

  # docker compose run --rm crawl https://example.org/
  crawl:
    <<: *es-acg
    profiles: [jobs]
    environment:
      ES_ACG_INDEX: *index
      ES_ACG_USERNAME: elastic
      ES_ACG_PASSWORD: *password
    entrypoint: [es-acg, crawl]
    healthcheck:
      disable: true

volumes:
  cache:
  indexes:
