# Keeps pod 0 of indexed-job.yaml unscheduled until the ConfigMap "dataset" exists, so that the
# other pods have a late master to wait for.
apiVersion: wait-for-master.io/v1alpha1
kind: Rendezvous
metadata:
  name: late-master
spec:
  targetRef: {apiVersion: batch/v1, kind: Job, name: all-reduce}
  targetFilter:
    selector:
      matchLabels: {batch.kubernetes.io/job-completion-index: "0"}
  gate:
    resources:
    - {apiVersion: v1, kind: ConfigMap, name: dataset}
