# Rules for the metrics of keel stat. Name this file under rule_files.
groups:
  - name: keel
    rules:
      - alert: KeelProcessSilent
        expr: keel_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.rank }} on {{ $labels.instance }} is stopped, frozen or under a debugger

      # A failed connection stays until its communicator is aborted, so this is a job that has not acted on its error.
      - alert: KeelConnectionFailed
        expr: count by (instance, rank, peer) (keel_flow_state{state="failed"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Rank {{ $labels.rank }} on {{ $labels.instance }} has lost {{ $labels.peer }}

      # One fault keeps every rank waiting, so there is one alert for each host.
      - alert: KeelRequestStuck
        expr: max by (instance) (keel_flow_oldest_request_seconds) > 300
        labels:
          severity: critical
        annotations:
          summary: A request on {{ $labels.instance }} has been pending for {{ $value | humanizeDuration }}; keel stat --job there names the cause

      - alert: KeelPortOutOfUse
        expr: count by (instance, port) (keel_flow_port_out_of_use)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A spare carries the traffic of {{ $labels.port }} on {{ $labels.instance }}

      - alert: KeelLinkFlapping
        expr: max by (instance) (increase(keel_flow_recoveries_total[15m])) > 3
        labels:
          severity: warning
        annotations:
          summary: A connection on {{ $labels.instance }} has recovered more than 3 times in 15 minutes

      # Those who only pass a wait on wait as much as they are waited for. Only two-sided waits count.
      - alert: KeelRankSlow
        expr: |
          max by (name) (label_replace(rate(keel_peer_wait_seconds_total[5m]), "name", "$1", "peer", "(.*)"))
            - on (name) group_right
          max by (name, instance, rank) (rate(keel_wait_seconds_total[5m]) * on (instance, pid, net) group_left (name) keel_process_info)
            > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Others spend their time waiting for rank {{ $labels.rank }} on {{ $labels.instance }}

      # This compares all links that Prometheus sees. Narrow it where they differ in nominal speed.
      - alert: KeelLinkSlow
        expr: |
          sum by (instance, nic, peer) (rate(keel_flow_transit_seconds_total[5m])) > 0.5
            and
          4 * sum by (instance, nic, peer) (rate(keel_flow_bytes_total{kind=~"send|one-sided"}[5m]))
            / sum by (instance, nic, peer) (rate(keel_flow_transit_seconds_total[5m]))
            < scalar(quantile(0.75,
              sum by (instance, nic, peer) (rate(keel_flow_bytes_total{kind=~"send|one-sided"}[5m]))
                / (sum by (instance, nic, peer) (rate(keel_flow_transit_seconds_total[5m])) > 0)))
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The link from {{ $labels.nic }} on {{ $labels.instance }} to {{ $labels.peer }} is busy, and moves less than a quarter of what others do
