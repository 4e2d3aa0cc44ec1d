# Prometheus alert rules for xrcmd. List this file under `rule_files`, and scrape the daemons in a
# job named xrcm. The guide's page on monitoring explains the metrics.
groups:
  - name: xrcm
    rules:
      - alert: XrcmDaemonDown
        expr: up{job="xrcm"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "xrcmd on {{ $labels.instance }} does not answer"
          description: "No job can start on the node, or connect to it. See `systemctl status xrcmd`."

      - alert: XrcmDaemonRestarts
        expr: changes(xrcm_start_time_seconds[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "xrcmd on {{ $labels.instance }} keeps restarting"
          description: "`journalctl -u xrcmd` has the cause."

      - alert: XrcmRailDown
        expr: xrcm_rail_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Rail {{ $labels.rail }} on {{ $labels.instance }} is down"
          description: "`xrcctl node check` names the cause."

      - alert: XrcmLinkSlow
        expr: >-
          xrcm_port_rate_bytes_per_second
          < on (job, rail) group_left quantile by (job, rail) (0.5, xrcm_port_rate_bytes_per_second)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Rail {{ $labels.rail }} on {{ $labels.instance }} is slower than on most nodes"
          description: "The link has come up with fewer lanes or at a lower speed. Check its cable."

      - alert: XrcmLinkFlaps
        expr: increase(xrcm_port_errors_total{counter=~"link_downed|link_error_recovery"}[1h]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Rail {{ $labels.rail }} on {{ $labels.instance }} keeps losing its link"
          description: "{{ $labels.counter }} is rising. Check the cable and the switch's port."

      - alert: XrcmLinkErrors
        expr: >-
          increase(xrcm_port_errors_total{
            counter=~"symbol_error|port_rcv_errors|local_link_integrity_errors"}[1h]) > 10
        labels: {severity: warning}
        annotations:
          summary: "Rail {{ $labels.rail }} on {{ $labels.instance }} receives damaged data"
          description: "{{ $labels.counter }} is rising. Check the cable and the switch's port."

      - alert: XrcmPacketsLost
        expr: rate(xrcm_port_errors_total{counter="local_ack_timeout_err"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests from rail {{ $labels.rail }} on {{ $labels.instance }} keep timing out"
          description: "`xrcctl top` shows the peers to which the ranks have to send again."

      - alert: XrcmQpsRunningOut
        expr: 2 * xrcm_receive_qps > 0.8 * xrcm_device_max_qps
        labels: {severity: warning}
        annotations:
          summary: "Rail {{ $labels.rail }} on {{ $labels.instance }} is running out of QPs"
          description: "`xrcctl domain show` says which jobs hold them."

      - alert: XrcmConnectsFail
        expr: rate(xrcm_failures_total{operation="connect"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Connects from {{ $labels.instance }} keep failing: {{ $labels.reason }}"
          description: "Try `xrcctl domain why` and `xrcctl peer show`."

      - alert: XrcmCertificateExpires
        expr: xrcm_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A certificate of {{ $labels.instance }} expires within 30 days"
          description: "`xrcctl node check` says when."
