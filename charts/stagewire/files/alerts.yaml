groups:
  - name: stagewire
    rules:
      - alert: StagewireHasNoLeader
        expr: absent(stagewire_operator_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            No operator holds the Lease. Transfers go on, but no pod is replaced.
      - alert: StagewirePipelineNotReady
        expr: max by (pipeline_namespace, pipeline) (stagewire_pipeline_condition{condition="Ready"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is not ready; see kubectl describe.
      - alert: StagewirePipelineDegraded
        expr: max by (pipeline_namespace, pipeline) (stagewire_pipeline_condition{condition="Degraded"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is degraded; see kubectl describe.
      - alert: StagewirePayloadsExpiring
        expr: sum by (namespace, pipeline, sender, receiver) (increase(stagewire_expired_payloads_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pipeline }}, edge {{ $labels.sender }} -> {{ $labels.receiver }}:
            payloads expire with no receiver; raise its ttl.
      - alert: StagewirePutsRefused
        expr: sum by (namespace, pipeline, sender, receiver) (increase(stagewire_refused_puts_total[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pipeline }}, edge {{ $labels.sender }} -> {{ $labels.receiver }}:
            senders get PoolFull; add receivers, or raise its inFlight.
      - alert: StagewirePayloadsCorrupted
        expr: sum by (namespace, pipeline, sender, receiver) (increase(stagewire_corrupted_payloads_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pipeline }}, edge {{ $labels.sender }} -> {{ $labels.receiver }}:
            payloads are dropped for wrong checksums.
      - alert: StagewireRequestsFailing
        expr: >-
          sum by (namespace, pipeline, stage) (rate(stagewire_request_errors_total[5m]))
          > 0.05 * sum by (namespace, pipeline, stage) (rate(stagewire_requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pipeline }}, stage {{ $labels.stage }}:
            over 5% of requests fail in its handler; see its pods' logs.
      - alert: StagewireRequestsRetried
        expr: >-
          sum by (namespace, pipeline, stage) (rate(stagewire_request_retries_total[5m]))
          > 0.05 * sum by (namespace, pipeline, stage) (rate(stagewire_requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pipeline }}, stage {{ $labels.stage }}:
            over 5% of requests are run again, as workers or pods keep dying.
      - alert: StagewireCallsUnanswered
        expr: >-
          sum by (namespace, pipeline, stage) (rate(stagewire_calls_total{outcome=~"timeout|refused"}[5m]))
          > 0.05 * sum by (namespace, pipeline, stage) (rate(stagewire_calls_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pipeline }}, stage {{ $labels.stage }}:
            over 5% of its calls time out or are refused; kubectl stagewire status shows the bottleneck.
      - alert: StagewireRequestsQueueing
        expr: >-
          sum by (namespace, pipeline, stage) (rate(stagewire_queue_seconds_sum[5m]))
          > 10 * sum by (namespace, pipeline, stage) (rate(stagewire_handler_seconds_sum[5m]))
          and sum by (namespace, pipeline, stage) (rate(stagewire_queue_seconds_sum[5m]))
          > sum by (namespace, pipeline, stage) (rate(stagewire_queue_seconds_count[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.namespace }}/{{ $labels.pipeline }}, stage {{ $labels.stage }}:
            requests wait over a second, and ten times as long as they run; add replicas.
