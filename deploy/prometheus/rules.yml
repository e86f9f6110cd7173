groups:
  - name: hitfinder
    rules:
      - record: instance:hitfinder_judged_frames:rate1m
        expr: sum without (verdict) (rate(hitfinder_frames_total{verdict=~"hit|maybe|miss"}[1m]))

      # Without frames these two have no value. Zero would read as a sample that has run out.
      - record: instance:hitfinder_hits_per_judged_frame:ratio_rate1m
        expr: |
          sum without (verdict) (rate(hitfinder_frames_total{verdict="hit"}[1m]))
          / (instance:hitfinder_judged_frames:rate1m > 0)

      - record: instance:hitfinder_hits_per_judged_frame:ratio_rate30m
        expr: |
          sum without (verdict) (rate(hitfinder_frames_total{verdict="hit"}[30m]))
          / (sum without (verdict) (rate(hitfinder_frames_total{verdict=~"hit|maybe|miss"}[30m])) > 0)

      - alert: HitfinderDown
        expr: up{job="hitfinder"} == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "hitfinder on {{ $labels.instance }} does not respond."
          action: Start it again with the same output directory; it finishes the open files first.

      - alert: HitfinderStreamSilent
        expr: rate(hitfinder_received_frames_total[1m]) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "No frame has reached {{ $labels.instance }} for two minutes."
          action: Check that the detector is armed, its stream is on, and no other program takes the frames.

      # The second test asks for 20 expected hits a minute, so that chance does not fire it.
      - alert: HitfinderHitRateCollapsed
        expr: |
          instance:hitfinder_hits_per_judged_frame:ratio_rate1m
            < 0.25 * instance:hitfinder_hits_per_judged_frame:ratio_rate30m
          and instance:hitfinder_hits_per_judged_frame:ratio_rate30m
            * instance:hitfinder_judged_frames:rate1m * 60 >= 20
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "The hit rate on {{ $labels.instance }} is under a quarter of the last half hour's."
          action: Check the jet's alignment, the sample's flow and the beam. Look at a vetoed frame on the live page.

      - alert: HitfinderFramesMissing
        expr: increase(hitfinder_missing_frames_total[2m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Frames that the detector numbered never reached {{ $labels.instance }}."
          action: Look for a second consumer of the stream and for drops on the network. missing.csv lists the ids.

      - alert: HitfinderFramesLost
        expr: increase(hitfinder_lost_frames_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A worker on {{ $labels.instance }} died with frames in its queue."
          action: Find the cause in the log, and check the machine's memory. missing.csv lists the ids.

      - alert: HitfinderFramesUnclassified
        expr: increase(hitfinder_frames_total{verdict="unclassified"}[1m]) > 0
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is storing frames without a verdict."
          action: Fix the cause that the log and frames.csv give. Replay unjudged.lst afterwards.

      - alert: HitfinderFramesCorrupt
        expr: increase(hitfinder_frames_total{verdict="corrupt"}[1m]) > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} receives messages that it cannot decode."
          action: Check --protocol and the detector's stream format. The bytes are kept in rejected/.

      - alert: HitfinderFallingBehind
        expr: max without (worker) (hitfinder_queue_fill_ratio) > 0.5
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "A queue on {{ $labels.instance }} is over half full."
          action: Add workers or a GPU, or lower the frame rate. Once a queue is full, frames are stored unclassified.

      - alert: HitfinderDiskFilling
        expr: hitfinder_disk_full_in_seconds < 1800 or hitfinder_disk_free_bytes < 1e9
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The output disk of {{ $labels.instance }} has under 30 minutes or 1 GB left."
          action: Free some space now, for instance by moving finished .cxi files away. The run ends when the disk is full.

      - alert: HitfinderWorkersRestarting
        expr: increase(hitfinder_worker_restarts_total[10m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: "Workers on {{ $labels.instance }} keep dying."
          action: Find the cause in the log, and check the machine's memory and the GPU. Too many deaths end the run.

      - alert: HitfinderGpuLost
        expr: increase(hitfinder_faults_total{kind="device"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker on {{ $labels.instance }} has left its GPU for the CPU, and is slower."
          action: Read the driver's error in the log, watch the queue fill, and restart between runs.

      - alert: HitfinderVetoFailed
        expr: hitfinder_veto_self_test_state{state="failed"} == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "The veto on {{ $labels.instance }} has failed its self-test, so every frame is stored."
          action: Watch the disk. Give a geometry and a mask, raise --blank-share or adapt the model. Replay unjudged.lst afterwards.

      # Without misses there is nothing to test, and nothing that the veto could discard.
      - alert: HitfinderVetoPending
        expr: |
          hitfinder_veto_self_test_state{state="pending"} == 1
          and ignoring (state, verdict) increase(hitfinder_frames_total{verdict="miss"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The self-test on {{ $labels.instance }} has had no result for five minutes, so every miss is stored."
          action: Watch the disk. Look in the log for a setup that keeps changing, and check that the workers keep up.

      # Without --cell, or while the search is skipped under load, no frame counts as searched.
      - alert: HitfinderIndexingStopped
        expr: |
          sum without (group) (increase(hitfinder_indexing_indexed_frames_total[2m])) == 0
          and sum without (group) (increase(hitfinder_indexing_searched_frames_total[2m])) >= 50
        for: 30s
        labels: {severity: warning}
        annotations:
          summary: "Hits arrive on {{ $labels.instance }}, but none has been indexed for two minutes."
          action: Check that the cell is this sample's, and the distance and photon energy. Look for salt or ice on the live page.
