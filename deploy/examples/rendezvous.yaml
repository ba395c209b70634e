# Keeps a pod unscheduled until its ConfigMap exists. The namespace needs the label wait-for-master.io/inject=true.
apiVersion: wait-for-master.io/v1alpha1
kind: Rendezvous
metadata:
  name: driver
spec:
  targetFilter:
    selector:
      matchLabels: {spark-role: driver}
  gate:
    resources:
    - {apiVersion: v1, kind: ConfigMap, name: driver-conf}
    timeout: 30m
