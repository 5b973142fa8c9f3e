# Alert rules for Prometheus. Add this file to `rule_files`. With --metrics-prefix, replace
# `spectre:` throughout. docs/troubleshooting.md says what to do about each alert.
groups:
  - name: spectre
    rules:
      - alert: SpectreNoDrafter
        expr: |
          sum without (drafter) (spectre:drafter_up) == 0
          and sum without (drafter, state) (spectre:drafter_state) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} can use none of its drafters, so it answers more slowly."

      # A drafter that is draining was stopped on purpose.
      - alert: SpectreDrafterDown
        expr: sum without (state) (spectre:drafter_state{state=~"dead|refused|late"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the drafter {{ $labels.drafter }}."

      # Each ratio needs some traffic behind it, or a single hard prompt would raise the alert.
      - alert: SpectreLowAcceptance
        expr: |
          rate(spectre:drafter_accepted_tokens_total[10m])
            / rate(spectre:drafter_judged_tokens_total[10m]) < 0.3
          and increase(spectre:drafter_judged_tokens_total[10m]) > 100
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            {{ $labels.instance }} accepts {{ $value | humanizePercentage }} of the drafts of
            {{ $labels.drafter }}.

      - alert: SpectreDraftingLoses
        expr: |
          rate(spectre:plain_seconds_total[10m]) / rate(spectre:busy_seconds_total[10m]) < 0.95
          and increase(spectre:busy_seconds_total[10m]) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} runs at {{ $value | humanizePercentage }} of the speed of plain
            decoding.

      - alert: SpectreBridgeDown
        expr: spectre:bridge_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The bridge {{ $labels.instance }} cannot use its server."

      - alert: SpectreRefusingRequests
        expr: sum without (reason) (rate(spectre:admission_rejections_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is full, and answers requests with 429."
