global:
  scrape_interval: 2s
  evaluation_interval: 5s

rule_files: [rules.yml]

scrape_configs:
  - job_name: hitfinder # the rules rest on this name
    static_configs:
      - targets: ["hitfinder:9100"] # each daemon's --http address
