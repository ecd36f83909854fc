# One server on two nodes of eight GPUs. It needs the LeaderWorkerSet controller, an image with Shunter
# installed, and the model on a volume. Add whatever your cluster needs to give a pod its RDMA NICs.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: shunter
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      spec:
        terminationGracePeriodSeconds: 45
        containers:
          - name: shunter
            image: shunter:latest
            command: [shunter, serve, /models/Qwen3-235B-A22B-FP8, --host, 0.0.0.0, --data-parallel-size, "16"]
            securityContext:
              capabilities:
                add: [IPC_LOCK]
            resources:
              limits:
                nvidia.com/gpu: 8
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
        volumes:
          - name: models
            persistentVolumeClaim:
              claimName: models
---
apiVersion: v1
kind: Service
metadata:
  name: shunter-api
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: shunter
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - port: 8000
