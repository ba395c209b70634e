# A worker that waits for the Service `master`, with no operator, and then reads its variables from the env file.
apiVersion: v1
kind: Pod
metadata:
  name: worker
spec:
  restartPolicy: Never
  initContainers:
  - name: wait-for-master
    image: registry.example/wait-for-master:0.4.0
    args: ["master:29500", --rank=1, --world-size=2, --timeout=1h, --env-file=/run/rendezvous/env]
    volumeMounts:
    - {name: rendezvous, mountPath: /run/rendezvous}
  containers:
  - name: trainer
    image: busybox:1.37
    command: [sh, -c, "set -a; . /run/rendezvous/env; exec env"]
    volumeMounts:
    - {name: rendezvous, mountPath: /run/rendezvous, readOnly: true}
  volumes:
  - {name: rendezvous, emptyDir: {}}
