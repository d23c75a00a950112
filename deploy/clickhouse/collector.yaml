# An OpenTelemetry Collector (the contrib build) that writes submeter's spans to ClickHouse. bill.sql reads them.
#
# It has no batch processor and no queue, on purpose. With either, it would answer submeter before the spans are
# stored, and could then lose them. Without, a failure goes back to submeter, whose ledger is the queue.
# Put no sampler in this pipeline, and no TTL on the table before the bills are closed.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

exporters:
  clickhouse:
    endpoint: ${env:CLICKHOUSE_ENDPOINT} # such as tcp://clickhouse:9000
    username: ${env:CLICKHOUSE_USER}
    password: ${env:CLICKHOUSE_PASSWORD}
    database: otel
    traces_table_name: otel_traces
    create_schema: true
    # ClickHouse gathers the fleet's small inserts. Leave its wait_for_async_insert at 1.
    async_insert: true
    sending_queue:
      enabled: false
    retry_on_failure:
      enabled: false

service:
  pipelines:
    # There is none for metrics, so start submeter with OTEL_METRICS_EXPORTER=none.
    traces:
      receivers: [otlp]
      exporters: [clickhouse]
