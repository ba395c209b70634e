# A TensorFlow chief and a worker, each of which prints the sum 3.
apiVersion: wait-for-master.io/v1alpha1
kind: RendezvousJob
metadata:
  name: tensorflow
spec:
  framework: tensorflow
  backoffLimit: 0
  roles:
  - name: chief
    template: &pod
      spec:
        containers:
        - name: trainer
          image: registry.example/frameworks:1
          command: [python, -c]
          args:
          - |
            import tensorflow as tf
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
            def step():
                context = tf.distribute.get_replica_context()
                rank = context.replica_id_in_sync_group
                return rank, context.all_reduce("sum", tf.cast(rank + 1, tf.float32))
            rank, total = strategy.run(step)
            print(f"rank {int(rank)} of {strategy.num_replicas_in_sync}: sum {int(total)} with {tf.__version__}", flush=True)
  - name: worker
    template: *pod
