# Prometheus rules for a scrape job named draftgate. The chart narrows that matcher to its release.
# Every ratio divides summed counters, so it holds across replicas, and is absent with no data.
groups:
  - name: draftgate.records
    rules:
      - record: drafter:draftgate_output_tokens:rate5m
        expr: sum by (namespace, job, model_name, drafter, method) (rate(draftgate_output_tokens_total{job="draftgate"}[5m]))

      - record: drafter:draftgate_acceptance_rate:ratio_rate5m
        expr: |
          sum by (namespace, job, model_name, drafter, method) (rate(draftgate_accepted_tokens_total{job="draftgate"}[5m]))
          /
          (sum by (namespace, job, model_name, drafter, method) (rate(draftgate_draft_tokens_total{job="draftgate"}[5m])) > 0)

      - record: drafter:draftgate_mean_accepted_length:ratio_rate5m
        expr: |
          1 +
          sum by (namespace, job, model_name, drafter, method) (rate(draftgate_accepted_tokens_total{job="draftgate"}[5m]))
          /
          (sum by (namespace, job, model_name, drafter, method) (rate(draftgate_drafts_total{job="draftgate"}[5m])) > 0)

      - record: drafter:draftgate_tokens_per_step:ratio_rate5m
        expr: |
          sum by (namespace, job, model_name, drafter, method) (rate(draftgate_decode_tokens_total{job="draftgate"}[5m]))
          /
          (sum by (namespace, job, model_name, drafter, method) (rate(draftgate_decode_steps_total{job="draftgate"}[5m])) > 0)

      - record: drafter:draftgate_proposal_length:ratio_rate5m
        expr: |
          sum by (namespace, job, model_name, drafter, method) (rate(draftgate_allowed_draft_tokens_total{job="draftgate"}[5m]))
          /
          (sum by (namespace, job, model_name, drafter, method) (rate(draftgate_decode_steps_total{job="draftgate"}[5m])) > 0)

      # All the replicas' tokens ÷ the tokens that they would give with drafting off.
      - record: drafter:draftgate_proposal_gain:ratio_rate5m
        expr: |
          sum by (namespace, job, model_name, drafter, method) (
            rate(draftgate_output_tokens_total{job="draftgate"}[5m]) and (draftgate_proposal_gain_ratio{job="draftgate"} > 0)
          )
          /
          (sum by (namespace, job, model_name, drafter, method) (
            rate(draftgate_output_tokens_total{job="draftgate"}[5m]) / (draftgate_proposal_gain_ratio{job="draftgate"} > 0)
          ) > 0)

      - record: position:draftgate_position_acceptance_rate:ratio_rate5m
        expr: |
          sum by (namespace, job, model_name, drafter, method, position) (rate(draftgate_position_accepted_tokens_total{job="draftgate"}[5m]))
          /
          (sum by (namespace, job, model_name, drafter, method, position) (rate(draftgate_position_draft_tokens_total{job="draftgate"}[5m])) > 0)

  - name: draftgate.alerts
    rules:
      # The first position, because the overall rate also falls when proposals get longer.
      # Lookup methods miss by nature on some traffic, so they are held only to their own past.
      - alert: DraftgateAcceptanceCollapsed
        expr: |
          (
            position:draftgate_position_acceptance_rate:ratio_rate5m{job="draftgate", position="0", method!~"ngram.*|suffix"} < 0.2
            or
            position:draftgate_position_acceptance_rate:ratio_rate5m{job="draftgate", position="0"}
              < 0.5 * avg_over_time(position:draftgate_position_acceptance_rate:ratio_rate5m{job="draftgate", position="0"}[1d])
          )
          and on (namespace, job, model_name, drafter)
          sum by (namespace, job, model_name, drafter) (increase(draftgate_source_drafts_total{job="draftgate", source="drafter"}[30m])) > 100
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} accepts only {{ $value | humanizePercentage }} of the first tokens that {{ $labels.drafter }} drafts."
          description: >-
            If the model, the drafter or vLLM changed, run `draftgate check` and `draftgate verify`
            on the config. If the traffic changed, run `draftgate tune --prompts` on a sample of it.
            Meanwhile, set the length to auto or select another drafter.

      # Not quite 0, since `auto` keeps trying other lengths.
      - alert: DraftgateDrafterNotPaying
        expr: |
          drafter:draftgate_proposal_length:ratio_rate5m{job="draftgate", drafter!="none"} < 0.5
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model_name }} has kept the proposal length of {{ $labels.drafter }} near 0 for an hour."
          description: >-
            Drafting does not pay under this load, and the drafter holds its memory even with drafting off.
            Run `draftgate tune` at this concurrency, then select its winner, which may be none.

      # A first load gets an hour.
      # last_over_time bridges the failed scrapes of a gateway that keeps exiting and restarting.
      - alert: DraftgateEngineDown
        expr: |
          (last_over_time(draftgate_engine_up{job="draftgate"}[10m]) == 0 and on (namespace, job, instance) up{job="draftgate"})
          and
          (max_over_time(draftgate_engine_up{job="draftgate"}[1h]) == 1 or last_over_time(draftgate_engine_up{job="draftgate"}[10m] offset 50m))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} is not being served on {{ $labels.instance }}."
          description: >-
            Read the last error on the status page, or in /admin/models, and the engine's log.
            If the state is failed, fix the cause and restart the gateway.

      - alert: DraftgateEngineRestarting
        expr: |
          round(sum without (reason) (increase(draftgate_engine_restarts_total{job="draftgate", reason!="swap"}[30m]))) >= 2
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.model_name }} on {{ $labels.instance }} crashed or stalled {{ $value }} times in 30 minutes."
          description: >-
            Read the last error on the status page and the engine's log. If memory ran out, lower
            gpu_memory_utilization or max_num_seqs. To rule the drafter out, select none.

      # Longer than the rate looks back, so that one restart's burst does not raise it.
      - alert: DraftgateRequestsFailing
        expr: |
          sum by (namespace, job, model_name) (rate(draftgate_requests_total{job="draftgate", status=~"5.."}[5m]))
          /
          sum by (namespace, job, model_name) (rate(draftgate_requests_total{job="draftgate"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ or $labels.model_name $labels.job }} fail."
          description: >-
            Read their status in the dashboard or the access log. For 500 and 502, read the last error
            on the status page and the engine's log. For 503, add replicas or raise the limit that the
            answers name.

      - alert: DraftgateDrafterFallback
        expr: draftgate_drafter_fallback{job="draftgate"} == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} dropped its drafter and serves without one."
          description: >-
            Read the last error on the status page, and run `draftgate check` on the config. Once it
            is fixed, select the drafter again or restart the gateway.

      - alert: DraftgateReloadFailed
        expr: draftgate_last_reload_successful{job="draftgate"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not apply its changed config."
          description: >-
            Read `last_reload` in /admin/models, which gives the cause and says which config serves.
            Mend the file and reload. A restart would read the same file.

      # A revision that fails is tried again every five minutes, until a later one has had its trial.
      - alert: DraftgateRevisionsFailing
        expr: draftgate_revision_failing_loads{job="draftgate"} >= 3
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} on {{ $labels.instance }} keeps failing to load new revisions of its head."
          description: >-
            The kept revision still serves. Read the reason on the status page, then mend the trainer
            or the volume, and delete the revisions that fail.

      - alert: DraftgateGatewayDown
        expr: up{job="draftgate"} == 0 or absent(up{job="draftgate"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ or $labels.instance $labels.job }}."
          description: >-
            Read the container's log: the gateway exits on a bad config or a GPU that it cannot open.
            If it runs, check that the network policy admits Prometheus.
