# For `promtool test rules`. Each alert has an instance that must raise it, and one that must not.
rule_files: [../../dashboards/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'spectre:drafter_up{instance="bad",drafter="a"}', values: 0x40}
      - {series: 'spectre:drafter_state{instance="bad",drafter="a",state="dead"}', values: 1x40}
      - {series: 'spectre:drafter_up{instance="good",drafter="a"}', values: 1x40}
      - {series: 'spectre:drafter_state{instance="good",drafter="a",state="up"}', values: 1x40}
      - {series: 'spectre:drafter_up{instance="good",drafter="b"}', values: 0x40}
      - {series: 'spectre:drafter_state{instance="good",drafter="b",state="draining"}', values: 1x40}
      # Under a plugin, the series of a drafter that was removed stay at 0.
      - {series: 'spectre:drafter_up{instance="plugin",drafter="a"}', values: 0x40}
      - {series: 'spectre:drafter_state{instance="plugin",drafter="a",state="dead"}', values: 0x40}
      - {series: 'spectre:drafter_judged_tokens_total{instance="bad",drafter="a"}', values: 0+100x40}
      - {series: 'spectre:drafter_accepted_tokens_total{instance="bad",drafter="a"}', values: 0+10x40}
      - {series: 'spectre:drafter_judged_tokens_total{instance="good",drafter="a"}', values: 0+100x40}
      - {series: 'spectre:drafter_accepted_tokens_total{instance="good",drafter="a"}', values: 0+70x40}
      - {series: 'spectre:drafter_judged_tokens_total{instance="quiet",drafter="a"}', values: 0+1x40}
      - {series: 'spectre:drafter_accepted_tokens_total{instance="quiet",drafter="a"}', values: 0x40}
      - {series: 'spectre:busy_seconds_total{instance="bad"}', values: 0+50x40}
      - {series: 'spectre:plain_seconds_total{instance="bad"}', values: 0+40x40}
      - {series: 'spectre:busy_seconds_total{instance="good"}', values: 0+50x40}
      - {series: 'spectre:plain_seconds_total{instance="good"}', values: 0+50x40}
      - {series: 'spectre:bridge_up{instance="bad"}', values: 0x40}
      - {series: 'spectre:bridge_up{instance="good"}', values: 1x40}
      - {series: 'spectre:admission_rejections_total{instance="bad",reason="a"}', values: 0+1x40}
      - {series: 'spectre:admission_rejections_total{instance="good",reason="a"}', values: 7x40}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="SpectreNoDrafter",instance="bad"}', value: 1}
          - {labels: '{alertname="SpectreDrafterDown",instance="bad"}', value: 1}
          - {labels: '{alertname="SpectreLowAcceptance",instance="bad"}', value: 1}
          - {labels: '{alertname="SpectreDraftingLoses",instance="bad"}', value: 1}
          - {labels: '{alertname="SpectreBridgeDown",instance="bad"}', value: 1}
          - {labels: '{alertname="SpectreRefusingRequests",instance="bad"}', value: 1}
    alert_rule_test:
      - alertname: SpectreDraftingLoses
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: bad runs at 80% of the speed of plain decoding.}
