# A StatefulSet whose pods wait until pod 0 listens, and keep the env file current with a sidecar.
apiVersion: v1
kind: Service
metadata:
  name: ring
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: ring}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ring
spec:
  serviceName: ring
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: ring}
  template:
    metadata:
      labels:
        app: ring
        wait-for-master.io/inject: "true"
      annotations:
        wait-for-master.io/probe: "true"
        wait-for-master.io/sidecar: "true"
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: trainer
        image: busybox:1.37
        command: [sh, -c, 'cat /run/rendezvous/env; exec nc -ll -p "$MASTER_PORT" -e true']
