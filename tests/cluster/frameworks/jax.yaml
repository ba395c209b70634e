# Two JAX processes, each of which prints the sum 3.
apiVersion: wait-for-master.io/v1alpha1
kind: RendezvousJob
metadata:
  name: jax
spec:
  framework: jax
  backoffLimit: 0
  roles:
  - name: worker
    replicas: 2
    template:
      spec:
        containers:
        - name: trainer
          image: registry.example/frameworks:1
          command: [python, -c]
          args:
          - |
            import os, jax
            from jax.experimental.multihost_utils import process_allgather
            # JAX reads JAX_COORDINATOR_ADDRESS by itself.
            jax.distributed.initialize(
                num_processes=int(os.environ["JAX_NUM_PROCESSES"]), process_id=int(os.environ["JAX_PROCESS_ID"])
            )
            total = process_allgather(jax.process_index() + 1).sum()
            print(f"rank {jax.process_index()} of {jax.process_count()}: sum {total} with {jax.__version__}", flush=True)
