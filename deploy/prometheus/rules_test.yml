# promtool test rules deploy/prometheus/rules_test.yml
# In each test, only the instance a should fire, and not before its time.
rule_files: [rules.yml]
evaluation_interval: 10s

tests:
  - name: a daemon that stops responding
    interval: 10s
    input_series:
      - {series: 'up{instance="a", job="hitfinder"}', values: 1x11 0x12}
      - {series: 'up{instance="b", job="hitfinder"}', values: 1x11 0 1x12}
    alert_rule_test:
      - {alertname: HitfinderDown, eval_time: 2m10s, exp_alerts: []}
      - alertname: HitfinderDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, job: hitfinder}
            exp_annotations:
              summary: hitfinder on a does not respond.
              action: Start it again with the same output directory; it finishes the open files first.

  - name: a stream that stops, beside one that only pauses
    interval: 10s
    input_series:
      - {series: 'hitfinder_received_frames_total{instance="a"}', values: 0+100x12 1200x20}
      - {series: 'hitfinder_received_frames_total{instance="b"}', values: 0+100x12 1200x6 1300+100x14}
    alert_rule_test:
      - {alertname: HitfinderStreamSilent, eval_time: 3m30s, exp_alerts: []}
      - alertname: HitfinderStreamSilent
        eval_time: 4m30s
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: No frame has reached a for two minutes.
              action: Check that the detector is armed, its stream is on, and no other program takes the frames.

  - name: a jet that misses the beam, beside a stopped stream and hits too rare to tell
    interval: 10s
    input_series:
      - {series: 'hitfinder_frames_total{instance="a", verdict="hit"}', values: 0+200x60 12010+10x18}
      - {series: 'hitfinder_frames_total{instance="a", verdict="miss"}', values: 0+800x80}
      - {series: 'hitfinder_frames_total{instance="b", verdict="hit"}', values: 0+200x60 12000x18}
      - {series: 'hitfinder_frames_total{instance="b", verdict="miss"}', values: 0+800x60 48000x18}
      - {series: 'hitfinder_frames_total{instance="c", verdict="hit"}', values: 0+1x60 60x18}
      - {series: 'hitfinder_frames_total{instance="c", verdict="miss"}', values: 0+800x80}
    alert_rule_test:
      - {alertname: HitfinderHitRateCollapsed, eval_time: 10m, exp_alerts: []}
      - alertname: HitfinderHitRateCollapsed
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The hit rate on a is under a quarter of the last half hour's.
              action: Check the jet's alignment, the sample's flow and the beam. Look at a vetoed frame on the live page.
    promql_expr_test:
      - expr: instance:hitfinder_hits_per_judged_frame:ratio_rate1m{instance="b"}
        eval_time: 12m
        exp_samples: []

  - name: ids that never come, beside a daemon that was restarted
    interval: 10s
    input_series:
      - {series: 'hitfinder_missing_frames_total{instance="a"}', values: 0x12 5x12}
      - {series: 'hitfinder_missing_frames_total{instance="b"}', values: 7x12 0x12}
    alert_rule_test:
      - {alertname: HitfinderFramesMissing, eval_time: 2m, exp_alerts: []}
      - alertname: HitfinderFramesMissing
        eval_time: 2m30s
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Frames that the detector numbered never reached a.
              action: Look for a second consumer of the stream and for drops on the network. missing.csv lists the ids.

  - name: a worker that dies with frames
    interval: 10s
    input_series:
      - {series: 'hitfinder_lost_frames_total{instance="a"}', values: 0x12 3x12}
      - {series: 'hitfinder_lost_frames_total{instance="b"}', values: 0x24}
    alert_rule_test:
      - {alertname: HitfinderFramesLost, eval_time: 2m, exp_alerts: []}
      - alertname: HitfinderFramesLost
        eval_time: 2m30s
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A worker on a died with frames in its queue.
              action: Find the cause in the log, and check the machine's memory. missing.csv lists the ids.

  - name: frames without a verdict
    interval: 10s
    input_series:
      - {series: 'hitfinder_frames_total{instance="a", verdict="unclassified"}', values: 0x12 10+10x12}
      - {series: 'hitfinder_frames_total{instance="b", verdict="unclassified"}', values: 40x24}
      - {series: 'hitfinder_frames_total{instance="b", verdict="miss"}', values: 0+100x24}
    alert_rule_test:
      - {alertname: HitfinderFramesUnclassified, eval_time: 2m20s, exp_alerts: []}
      - alertname: HitfinderFramesUnclassified
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, verdict: unclassified}
            exp_annotations:
              summary: a is storing frames without a verdict.
              action: Fix the cause that the log and frames.csv give. Replay unjudged.lst afterwards.

  - name: messages that cannot be decoded
    interval: 10s
    input_series:
      - {series: 'hitfinder_frames_total{instance="a", verdict="corrupt"}', values: 0x12 10+10x12}
      - {series: 'hitfinder_frames_total{instance="b", verdict="corrupt"}', values: 40x24}
    alert_rule_test:
      - {alertname: HitfinderFramesCorrupt, eval_time: 2m20s, exp_alerts: []}
      - alertname: HitfinderFramesCorrupt
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, verdict: corrupt}
            exp_annotations:
              summary: a receives messages that it cannot decode.
              action: Check --protocol and the detector's stream format. The bytes are kept in rejected/.

  - name: a queue that grows, beside one that takes a burst
    interval: 10s
    input_series:
      - {series: 'hitfinder_queue_fill_ratio{instance="a", worker="0"}', values: 0x24}
      - {series: 'hitfinder_queue_fill_ratio{instance="a", worker="1"}', values: 0+0.04x24}
      - {series: 'hitfinder_queue_fill_ratio{instance="b", worker="0"}', values: 0x16 0.9 0.6 0x6}
    alert_rule_test:
      - {alertname: HitfinderFallingBehind, eval_time: 2m20s, exp_alerts: []}
      - alertname: HitfinderFallingBehind
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A queue on a is over half full.
              action: Add workers or a GPU, or lower the frame rate. Once a queue is full, frames are stored unclassified.

  - name: a disk that fills quickly
    interval: 10s
    input_series:
      - {series: 'hitfinder_disk_full_in_seconds{instance="a"}', values: 1930-10x24}
      - {series: 'hitfinder_disk_free_bytes{instance="a"}', values: 1e12x24}
      - {series: 'hitfinder_disk_full_in_seconds{instance="b"}', values: 9000x24}
      - {series: 'hitfinder_disk_free_bytes{instance="b"}', values: 1e12x24}
    alert_rule_test:
      - {alertname: HitfinderDiskFilling, eval_time: 2m20s, exp_alerts: []}
      - alertname: HitfinderDiskFilling
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: The output disk of a has under 30 minutes or 1 GB left.
              action: Free some space now, for instance by moving finished .cxi files away. The run ends when the disk is full.

  - name: repeated deaths, beside a single one
    interval: 10s
    input_series:
      - {series: 'hitfinder_worker_restarts_total{instance="a"}', values: 0x12 1x6 2x12}
      - {series: 'hitfinder_worker_restarts_total{instance="b"}', values: 0x12 1x18}
    alert_rule_test:
      - {alertname: HitfinderWorkersRestarting, eval_time: 3m, exp_alerts: []}
      - alertname: HitfinderWorkersRestarting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Workers on a keep dying.
              action: Find the cause in the log, and check the machine's memory and the GPU. Too many deaths end the run.

  - name: a GPU that fails
    interval: 10s
    input_series:
      - {series: 'hitfinder_faults_total{instance="a", kind="device"}', values: 0x12 1x12}
      - {series: 'hitfinder_faults_total{instance="b", kind="late_id"}', values: 0x12 1x12}
    alert_rule_test:
      - {alertname: HitfinderGpuLost, eval_time: 2m, exp_alerts: []}
      - alertname: HitfinderGpuLost
        eval_time: 2m30s
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, kind: device}
            exp_annotations:
              summary: A worker on a has left its GPU for the CPU, and is slower.
              action: Read the driver's error in the log, watch the queue fill, and restart between runs.

  - name: a self-test that fails, beside one that recovers at once
    interval: 10s
    input_series:
      - {series: 'hitfinder_veto_self_test_state{instance="a", state="failed"}', values: 0x12 1x12}
      - {series: 'hitfinder_veto_self_test_state{instance="b", state="failed"}', values: 0x15 1 1 0x7}
      - {series: 'hitfinder_veto_self_test_state{instance="b", state="passed"}', values: 1x15 0 0 1x7}
    alert_rule_test:
      - {alertname: HitfinderVetoFailed, eval_time: 2m20s, exp_alerts: []}
      - alertname: HitfinderVetoFailed
        eval_time: 2m50s
        exp_alerts:
          - exp_labels: {instance: a, severity: critical, state: failed}
            exp_annotations:
              summary: The veto on a has failed its self-test, so every frame is stored.
              action: Watch the disk. Give a geometry and a mask, raise --blank-share or adapt the model. Replay unjudged.lst afterwards.

  - name: a self-test without a result, beside an idle daemon and one that passes
    interval: 10s
    input_series:
      - {series: 'hitfinder_veto_self_test_state{instance="a", state="pending"}', values: 1x40}
      - {series: 'hitfinder_frames_total{instance="a", verdict="miss"}', values: 0+100x40}
      - {series: 'hitfinder_veto_self_test_state{instance="b", state="pending"}', values: 1x40}
      - {series: 'hitfinder_frames_total{instance="b", verdict="miss"}', values: 0x40}
      - {series: 'hitfinder_veto_self_test_state{instance="c", state="pending"}', values: 1x3 0x36}
      - {series: 'hitfinder_frames_total{instance="c", verdict="miss"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: HitfinderVetoPending, eval_time: 4m50s, exp_alerts: []}
      - alertname: HitfinderVetoPending
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning, state: pending}
            exp_annotations:
              summary: The self-test on a has had no result for five minutes, so every miss is stored.
              action: Watch the disk. Look in the log for a setup that keeps changing, and check that the workers keep up.

  - name: hits that stop indexing, beside a single group that does and too few hits to tell
    interval: 10s
    input_series:
      - {series: 'hitfinder_indexing_searched_frames_total{instance="a", group="on"}', values: 0+20x36}
      - {series: 'hitfinder_indexing_indexed_frames_total{instance="a", group="on"}', values: 0+10x12 120x24}
      - {series: 'hitfinder_indexing_searched_frames_total{instance="b", group="on"}', values: 0+20x36}
      - {series: 'hitfinder_indexing_indexed_frames_total{instance="b", group="on"}', values: 0x36}
      - {series: 'hitfinder_indexing_searched_frames_total{instance="b", group="off"}', values: 0+20x36}
      - {series: 'hitfinder_indexing_indexed_frames_total{instance="b", group="off"}', values: 0+10x36}
      - {series: 'hitfinder_indexing_searched_frames_total{instance="c"}', values: 0+1x36}
      - {series: 'hitfinder_indexing_indexed_frames_total{instance="c"}', values: 0x36}
    alert_rule_test:
      - {alertname: HitfinderIndexingStopped, eval_time: 4m, exp_alerts: []}
      - alertname: HitfinderIndexingStopped
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Hits arrive on a, but none has been indexed for two minutes.
              action: Check that the cell is this sample's, and the distance and photon energy. Look for salt or ice on the live page.
