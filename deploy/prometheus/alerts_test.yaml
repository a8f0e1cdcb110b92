# promtool test rules alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a process misses one scrape, and later stops
    interval: 1m
    input_series:
      - series: 'keel_up{instance="a",pid="7",rank="0",net="1"}'
        values: 1 0 1 0+0x5
    alert_rule_test:
      - alertname: KeelProcessSilent
        eval_time: 2m
        exp_alerts: []
      - alertname: KeelProcessSilent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pid: "7", rank: "0", net: "1"}
            exp_annotations:
              summary: Rank 0 on a is stopped, frozen or under a debugger

  - name: one connection has failed
    interval: 1m
    input_series:
      - series: 'keel_flow_state{instance="a",pid="7",rank="0",net="1",flow="1",kind="send",peer="b pid 7",nic="mlx5_0",peer_nic="mlx5_0",state="failed"}'
        values: 1+0x3
      - series: 'keel_flow_state{instance="c",pid="7",rank="2",net="1",flow="1",kind="send",peer="a pid 7",nic="mlx5_0",peer_nic="mlx5_0",state="ok"}'
        values: 1+0x3
    alert_rule_test:
      - alertname: KeelConnectionFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, rank: "0", peer: b pid 7}
            exp_annotations:
              summary: Rank 0 on a has lost b pid 7

  - name: a receive takes long
    interval: 1m
    input_series:
      - series: 'keel_flow_oldest_request_seconds{instance="a",pid="7",rank="0",net="1",flow="1",kind="receive",peer="b pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+60x10
    alert_rule_test:
      - alertname: KeelRequestStuck
        eval_time: 4m
        exp_alerts: []
      - alertname: KeelRequestStuck
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: A request on a has been pending for 6m 0s; keel stat --job there names the cause

  - name: a spare stands in
    interval: 1m
    input_series:
      - series: 'keel_flow_port_out_of_use{instance="a",pid="7",rank="0",net="1",flow="1",kind="send",peer="b pid 7",nic="mlx5_1",peer_nic="mlx5_0",port="mlx5_0"}'
        values: 1+0x10
    alert_rule_test:
      - alertname: KeelPortOutOfUse
        eval_time: 3m
        exp_alerts: []
      - alertname: KeelPortOutOfUse
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, port: mlx5_0}
            exp_annotations:
              summary: A spare carries the traffic of mlx5_0 on a

  - name: one link flaps, and another goes away and returns
    interval: 1m
    input_series:
      - series: 'keel_flow_recoveries_total{instance="a",pid="7",rank="0",net="1",flow="1",kind="send",peer="b pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+1x15
      - series: 'keel_flow_recoveries_total{instance="c",pid="7",rank="2",net="1",flow="1",kind="send",peer="d pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0 0 1 2+0x12
    alert_rule_test:
      - alertname: KeelLinkFlapping
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A connection on a has recovered more than 3 times in 15 minutes

  - name: in a ring, c waits for b and passes the wait on to a
    interval: 1m
    input_series:
      - series: 'keel_process_info{instance="a",pid="7",rank="0",net="1",name="a pid 7"}'
        values: 1+0x20
      - series: 'keel_wait_seconds_total{instance="a",pid="7",rank="0",net="1"}'
        values: 0+57x20
      - series: 'keel_peer_wait_seconds_total{instance="a",pid="7",rank="0",net="1",peer="c pid 7",peer_rank="2"}'
        values: 0+57x20
      - series: 'keel_process_info{instance="b",pid="7",rank="1",net="1",name="b pid 7"}'
        values: 1+0x20
      - series: 'keel_wait_seconds_total{instance="b",pid="7",rank="1",net="1"}'
        values: 0+3x20
      - series: 'keel_peer_wait_seconds_total{instance="b",pid="7",rank="1",net="1",peer="a pid 7",peer_rank="0"}'
        values: 0+3x20
      - series: 'keel_process_info{instance="c",pid="7",rank="2",net="1",name="c pid 7"}'
        values: 1+0x20
      - series: 'keel_wait_seconds_total{instance="c",pid="7",rank="2",net="1"}'
        values: 0+57x20
      - series: 'keel_peer_wait_seconds_total{instance="c",pid="7",rank="2",net="1",peer="b pid 7",peer_rank="1"}'
        values: 0+57x20
    alert_rule_test:
      - alertname: KeelRankSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, rank: "1", name: b pid 7}
            exp_annotations:
              summary: Others spend their time waiting for rank 1 on b

  - name: one link takes all the time for what the others move at once
    interval: 1m
    input_series:
      - series: 'keel_flow_bytes_total{instance="a",pid="7",rank="0",net="1",flow="1",kind="send",peer="b pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+1000000000x20
      - series: 'keel_flow_transit_seconds_total{instance="a",pid="7",rank="0",net="1",flow="1",kind="send",peer="b pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+2x20
      - series: 'keel_flow_bytes_total{instance="b",pid="7",rank="1",net="1",flow="1",kind="send",peer="c pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+1000000000x20
      - series: 'keel_flow_transit_seconds_total{instance="b",pid="7",rank="1",net="1",flow="1",kind="send",peer="c pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+58x20
      - series: 'keel_flow_bytes_total{instance="c",pid="7",rank="2",net="1",flow="1",kind="send",peer="a pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+1000000000x20
      - series: 'keel_flow_transit_seconds_total{instance="c",pid="7",rank="2",net="1",flow="1",kind="send",peer="a pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+2x20
    alert_rule_test:
      - alertname: KeelLinkSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, nic: mlx5_0, peer: c pid 7}
            exp_annotations:
              summary: The link from mlx5_0 on b to c pid 7 is busy, and moves less than a quarter of what others do

  - name: all links are busy alike
    interval: 1m
    input_series:
      - series: 'keel_flow_bytes_total{instance="a",pid="7",rank="0",net="1",flow="1",kind="send",peer="b pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+1000000000x20
      - series: 'keel_flow_transit_seconds_total{instance="a",pid="7",rank="0",net="1",flow="1",kind="send",peer="b pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+55x20
      - series: 'keel_flow_bytes_total{instance="b",pid="7",rank="1",net="1",flow="1",kind="send",peer="c pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+1000000000x20
      - series: 'keel_flow_transit_seconds_total{instance="b",pid="7",rank="1",net="1",flow="1",kind="send",peer="c pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+58x20
      - series: 'keel_flow_bytes_total{instance="c",pid="7",rank="2",net="1",flow="1",kind="send",peer="a pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+1000000000x20
      - series: 'keel_flow_transit_seconds_total{instance="c",pid="7",rank="2",net="1",flow="1",kind="send",peer="a pid 7",nic="mlx5_0",peer_nic="mlx5_0"}'
        values: 0+56x20
    alert_rule_test:
      - alertname: KeelLinkSlow
        eval_time: 20m
        exp_alerts: []
