# Each group is one `shunter serve`, with a pod on each of its nodes. `replicas` is left to whatever scales it.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: replica
spec:
  startupPolicy: LeaderCreated # A leader cannot become ready without its workers.
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 0, maxSurge: 1}
  leaderWorkerTemplate:
    size: 1
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: shunter
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: 320
        tolerations:
          - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        containers:
          - name: shunter
            image: shunter
            command: [shunter, serve]
            args: [--host=0.0.0.0, --device=cuda, --shutdown-timeout=300]
            env:
              - {name: HF_HUB_OFFLINE, value: "1"}
              - name: SHUNTER_CLUSTER_SECRET # A group's pods prove it to each other, and a router to the leader.
                valueFrom: {secretKeyRef: {name: shunter, key: cluster-secret}}
            ports:
              - {name: http, containerPort: 8000}
            # Only the leader listens. A worker exits if its leader does.
            startupProbe:
              exec: &health
                command: [sh, -c, 'test "$LWS_WORKER_INDEX" != 0 || curl -fsS -m 4 http://127.0.0.1:8000/health']
              timeoutSeconds: 5
              periodSeconds: 10
              failureThreshold: 360 # An hour to load.
            readinessProbe: {exec: *health, timeoutSeconds: 5, periodSeconds: 10}
            livenessProbe: {exec: *health, timeoutSeconds: 5, periodSeconds: 20, failureThreshold: 6}
            securityContext:
              runAsUser: 0 # Kubernetes makes an added capability effective only for root.
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL], add: [IPC_LOCK]}
            resources:
              # No CPU limit: throttling one polling thread would stall every rank.
              requests: {cpu: 32, memory: 128Gi}
              limits: {nvidia.com/gpu: 8}
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
        volumes:
          - name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
