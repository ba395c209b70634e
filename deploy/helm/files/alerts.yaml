groups:
- name: wait-for-master
  rules:
  # Summed over all reasons, so that a change of cause does not reset `for`.
  - alert: WaitForMasterPodsStuck
    expr: sum by (namespace) (max_over_time(wait_for_master_waiting_pods{reason!~"Starting|Queued"}[2m])) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Pods in {{ $labels.namespace }} are stuck waiting. Run kubectl wait-for-master why on their job.
  - alert: WaitForMasterPodsSlow
    expr: sum by (namespace) (max_over_time(wait_for_master_waiting_pods{reason="Starting"}[2m])) > 0
    for: 45m
    labels: {severity: info}
    annotations:
      summary: Pods in {{ $labels.namespace }} have been starting for 45 minutes, and the operator has found no fault.
  # Only the API server's metrics count the requests that never reach the operator.
  - alert: WaitForMasterWebhookFailing
    expr: >-
      sum(rate(wait_for_master_admissions_total{outcome=~"failed|invalid"}[5m])) > 0
      or sum(rate(apiserver_admission_webhook_rejection_count{name="pod.wait-for-master.io",error_type="calling_webhook_error"}[5m])) > 0
      or sum(rate(apiserver_admission_webhook_fail_open_count{name="namespace.wait-for-master.io"}[5m])) > 0
    for: 6m
    labels: {severity: critical}
    annotations:
      summary: Labelled pods are refused, or start without their waiter. Read the operator's log.
  - alert: WaitForMasterNoLeader
    expr: absent(wait_for_master_leader == 1)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No operator replica is the leader, so no scheduling gate is removed and no RendezvousJob starts.
  - alert: WaitForMasterConfigInvalid
    expr: min(wait_for_master_config_valid) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The operator's ConfigMap is invalid, and a replica that restarts will fail. Read its log.
  - alert: WaitForMasterDegraded
    expr: max(wait_for_master_api_faults) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: An operator replica's requests to the API server are failing. Read its /healthz or its log.
