# A small se_e2_a for water clusters and periodic cells. Paths are relative to the folder you train in.
model:
  type_map: [O, H]
  descriptor:
    type: se_e2_a
    sel: auto
    rcut: 5.0
    rcut_smth: 0.5
    neuron: [12, 24, 48]
    axis_neuron: 6
    seed: 1
  fitting_net:
    neuron: [64, 64, 64]
    seed: 1

learning_rate:
  type: cosine
  start_lr: 1e-2
  stop_lr: 5e-5
  warmup_steps: 200

loss:
  start_pref_e: 2
  limit_pref_e: 20
  start_pref_f: 100
  limit_pref_f: 20
  start_pref_v: 10
  limit_pref_v: 10

training:
  training_data:
    systems: [data/train]
    batch_size: auto:48
    auto_prob: prob_uniform
  validation_data:
    systems: [data/valid]
    batch_size: auto:48
    numb_btch: 10
  numb_steps: 8000
  gradient_max_norm: 100
  disp_freq: 1000
  save_freq: 4000
  seed: 1
  enable_compile: true
  enable_tabulation: false  # at this learning rate the nets soon become too rough for a table
