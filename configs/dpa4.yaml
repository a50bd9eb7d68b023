# DPA4-Mini: messages that turn with the structure. It is the most accurate model.
# docs/models.md lists the other sizes.
model:
  type: dpa4
  type_map: [O, H]  # your elements
  descriptor:
    rcut: 6.0
    channels: 32
    lmax: 2  # the first thing to lower for speed
    n_blocks: 2
    mixing_layers: 3
    radial_so2_mode: degree_channel
    radial_so2_rank: 1
    edge_norm: false
    message_node_so3: true
    ffn_so3_grid: true
    grid_branch: [0, 0, 1]
    so3_readout: mlp
    precision: float32
    seed: 1
  fitting_net:
    precision: float32
    seed: 1
  # For collisions and high pressures, this adds the repulsion of the nuclei:
  # bridging_method: ZBL

learning_rate:
  type: wsd  # constant until the last steps
  start_lr: 4.5e-4
  stop_lr: 1e-6
  warmup_steps: 100

optimizer:
  type: HybridMuon
  weight_decay: 0.001

# Absolute errors, with fixed weights.
loss:
  loss_func: mae
  f_use_norm: true
  start_pref_e: 20
  limit_pref_e: 20
  start_pref_f: 20
  limit_pref_f: 20
  # If the data has virials, these teach the model the pressure:
  # start_pref_v: 5
  # limit_pref_v: 5

training:
  training_data:
    systems: [data/train]  # searched for deepmd/npy systems
    batch_size: auto  # as many frames as make up 32 atoms
  validation_data:
    systems: [data/valid]
    numb_btch: 10
  numb_steps: 1000000
  seed: 1
  gradient_max_norm: 5
