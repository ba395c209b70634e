# Flags from a mounted ConfigMap and from envFrom. Where both give a flag, the variable wins.
apiVersion: v1
kind: ConfigMap
metadata:
  name: waiter-flags
data:
  targets: master:29500
  timeout: 1h
  env-file: "-"
  world-size: "2"
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: waiter-variables
data:
  WFM_LOG_FORMAT: json
  WFM_WORLD_SIZE: "8"
---
apiVersion: v1
kind: Pod
metadata:
  name: worker
spec:
  restartPolicy: Never
  initContainers:
  - name: wait-for-master
    image: registry.example/wait-for-master:0.4.0
    args: [--config=/etc/wait-for-master]
    envFrom:
    - configMapRef: {name: waiter-variables}
    volumeMounts:
    - {name: flags, mountPath: /etc/wait-for-master}
  containers:
  - name: trainer
    image: busybox:1.37
    command: [echo, training]
  volumes:
  - name: flags
    configMap: {name: waiter-flags}
