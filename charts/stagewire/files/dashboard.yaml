# A Grafana dashboard. The chart turns it into JSON.
title: Stagewire
uid: stagewire
schemaVersion: 39
refresh: 10s
time: {from: now-1h, to: now}
templating:
  list:
    - {name: datasource, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: &source {type: prometheus, uid: "${datasource}"}
      query: label_values(stagewire_agent_info, namespace)
      refresh: 2
    - name: pipeline
      type: query
      datasource: *source
      query: label_values(stagewire_agent_info{namespace="$namespace"}, pipeline)
      refresh: 2
panels:
  - id: 1
    title: Bytes delivered
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: Bps}}
    targets:
      - refId: A
        legendFormat: "{{sender}} → {{receiver}}"
        expr: sum by (sender, receiver) (rate(stagewire_delivered_bytes_total{namespace="$namespace", pipeline="$pipeline", role="sender"}[$__rate_interval]))
  - id: 2
    title: Payloads delivered
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops}}
    targets:
      - refId: A
        legendFormat: "{{sender}} → {{receiver}}"
        expr: sum by (sender, receiver) (rate(stagewire_delivered_payloads_total{namespace="$namespace", pipeline="$pipeline", role="sender"}[$__rate_interval]))
  - id: 3
    title: From put to delivery
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: "{{sender}} → {{receiver}} p50"
        expr: histogram_quantile(0.5, sum by (sender, receiver, le) (rate(stagewire_delivery_seconds_bucket{namespace="$namespace", pipeline="$pipeline", role="sender"}[$__rate_interval])))
      - refId: B
        legendFormat: "{{sender}} → {{receiver}} p99"
        expr: histogram_quantile(0.99, sum by (sender, receiver, le) (rate(stagewire_delivery_seconds_bucket{namespace="$namespace", pipeline="$pipeline", role="sender"}[$__rate_interval])))
  - id: 4
    title: Backlog
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: "{{sender}} → {{receiver}}"
        expr: sum by (sender, receiver) (stagewire_backlog_payloads{namespace="$namespace", pipeline="$pipeline", role="sender"})
      - refId: B
        legendFormat: "{{sender}} → {{receiver}} blocked"
        expr: sum by (sender, receiver) (stagewire_waiting_calls{namespace="$namespace", pipeline="$pipeline", role="sender"})
  - id: 5
    title: Pool use of the fullest pod
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        legendFormat: "{{sender}} → {{receiver}} {{role}}"
        expr: max by (sender, receiver, role) (stagewire_pool_used_bytes{namespace="$namespace", pipeline="$pipeline"} / stagewire_pool_budget_bytes)
  - id: 6
    title: Expiries and refusals
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops}}
    targets:
      - refId: A
        legendFormat: "{{sender}} → {{receiver}} expired"
        expr: sum by (sender, receiver) (rate(stagewire_expired_payloads_total{namespace="$namespace", pipeline="$pipeline", role="sender"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{sender}} → {{receiver}} PoolFull"
        expr: sum by (sender, receiver) (rate(stagewire_refused_puts_total{namespace="$namespace", pipeline="$pipeline", role="sender"}[$__rate_interval]))
  - id: 7
    title: Replicas
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: "{{stage}} wanted"
        expr: max by (stage) (stagewire_stage_replicas{pipeline_namespace="$namespace", pipeline="$pipeline"})
      - refId: B
        legendFormat: "{{stage}} ready"
        expr: max by (stage) (stagewire_stage_ready_replicas{pipeline_namespace="$namespace", pipeline="$pipeline"})
  - id: 8
    title: Requests in the stages
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: "{{stage}} queued"
        expr: sum by (stage) (stagewire_queued_requests{namespace="$namespace", pipeline="$pipeline"})
      - refId: B
        legendFormat: "{{stage}} executing"
        expr: sum by (stage) (stagewire_executing_requests{namespace="$namespace", pipeline="$pipeline"})
  - id: 9
    title: Requests handled
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 32, w: 12, h: 8}
    fieldConfig: {defaults: {unit: reqps}}
    targets:
      - refId: A
        legendFormat: "{{stage}}"
        expr: sum by (stage) (rate(stagewire_requests_total{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{stage}} errors"
        expr: sum by (stage) (rate(stagewire_request_errors_total{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval]))
      - refId: C
        legendFormat: "{{stage}} retries"
        expr: sum by (stage) (rate(stagewire_request_retries_total{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval]))
  - id: 10
    title: Calls by outcome
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 32, w: 12, h: 8}
    fieldConfig: {defaults: {unit: reqps}}
    targets:
      - refId: A
        legendFormat: "{{stage}} {{outcome}}"
        expr: sum by (stage, outcome) (rate(stagewire_calls_total{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval]))
      - refId: B
        legendFormat: "{{stage}} replays"
        expr: sum by (stage) (rate(stagewire_replays_total{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval]))
  - id: 11
    title: Queue time
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 40, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: "{{stage}} p50"
        expr: histogram_quantile(0.5, sum by (stage, le) (rate(stagewire_queue_seconds_bucket{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval])))
      - refId: B
        legendFormat: "{{stage}} p99"
        expr: histogram_quantile(0.99, sum by (stage, le) (rate(stagewire_queue_seconds_bucket{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval])))
  - id: 12
    title: Handler time
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 40, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        legendFormat: "{{stage}} p50"
        expr: histogram_quantile(0.5, sum by (stage, le) (rate(stagewire_handler_seconds_bucket{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval])))
      - refId: B
        legendFormat: "{{stage}} p99"
        expr: histogram_quantile(0.99, sum by (stage, le) (rate(stagewire_handler_seconds_bucket{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval])))
  - id: 13
    title: Mean batch size
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 48, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        legendFormat: "{{stage}}"
        expr: sum by (stage) (rate(stagewire_batch_size_sum{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval])) / sum by (stage) (rate(stagewire_batch_size_count{namespace="$namespace", pipeline="$pipeline"}[$__rate_interval]))
