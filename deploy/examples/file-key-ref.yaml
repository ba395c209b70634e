# The kubelet sets the variables from the file, so the trainer needs no shell. On 1.34 this needs the EnvFiles
# feature gate and the plain format. From 1.35, use the shell format.
apiVersion: v1
kind: Pod
metadata:
  name: worker
spec:
  restartPolicy: Never
  initContainers:
  - name: wait-for-master
    image: registry.example/wait-for-master:0.4.0
    args: ["master:29500", --timeout=1h, --env-file=/run/rendezvous/env, --env-format=plain]
    volumeMounts:
    - {name: rendezvous, mountPath: /run/rendezvous}
  containers:
  - name: trainer
    image: busybox:1.37
    command: [env]
    env:
    - name: MASTER_IP
      valueFrom:
        fileKeyRef: {volumeName: rendezvous, path: env, key: MASTER_IP}
  volumes:
  - {name: rendezvous, emptyDir: {}}
