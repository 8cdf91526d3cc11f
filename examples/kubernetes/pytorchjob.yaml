# Two pods of four GPUs, for Kubeflow's training operator: kubectl apply -f pytorchjob.yaml
# The image needs train.py from this folder, abreast, scikit-learn and s3fs.
# The secret holds AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: digits
spec:
  runPolicy:
    backoffLimit: 10
  pytorchReplicaSpecs:
    Master: &pods
      replicas: 1
      # When one pod fails or is evicted, all end and start again, and the script resumes.
      restartPolicy: OnFailure
      template:
        spec:
          # After SIGTERM the job finishes its step and uploads a checkpoint. The default is 30 seconds.
          terminationGracePeriodSeconds: 300
          containers:
            - name: pytorch
              image: registry.example.com/digits:1
              # No shell in between, which would keep SIGTERM from the script.
              command: [python, train.py, "s3://my-bucket/runs/digits"]
              envFrom:
                - secretRef:
                    name: s3-keys
              resources:
                limits:
                  nvidia.com/gpu: 4
                  cpu: 16
                  memory: 64Gi
              volumeMounts:
                - name: shm
                  mountPath: /dev/shm
          volumes:
            # A container has 64 MB here by default, too little for loader workers and NCCL.
            - name: shm
              emptyDir:
                medium: Memory
                sizeLimit: 8Gi
    Worker:
      <<: *pods
      replicas: 1
