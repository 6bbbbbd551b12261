# A job that can be captured with: profctl trigger --k8s-selector app=train
# It shares the socket directory with the daemon, read-only, and nothing else.
apiVersion: v1
kind: Pod
metadata:
  name: train-0
  labels:
    app: train
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    supplementalGroups: [7461] # the daemon's PROFD_AGENT_GROUP
    seccompProfile:
      type: RuntimeDefault
  containers:
    - name: train
      # Yours, with profd installed and `import profd.agent.auto` in train.py.
      image: my-training-image
      command: [torchrun, --standalone, --nproc-per-node=2, train.py]
      env:
        - { name: PROFD_DIR, value: /run/profd }
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      volumeMounts:
        - { name: profd, mountPath: /run/profd, readOnly: true }
  volumes:
    - name: profd
      # Created if need be, so that the job also starts on a node with no daemon.
      hostPath: { path: /run/profd, type: DirectoryOrCreate }
