# The models that scripts/gpu_check times, in its order. They have the sizes of DeePMD-kit's water examples.
dpa4:
  type: dpa4
  descriptor: {rcut: 6.0, channels: 32, lmax: 2, n_blocks: 2, mixing_layers: 3, edge_norm: false,
    message_node_so3: true, ffn_so3_grid: true, grid_branch: [0, 0, 1], so3_readout: mlp, use_amp: true, seed: 1}
  fitting_net: {seed: 1}

dpa4c:
  descriptor: {type: dpa4c, rcut: 6.0, channels: 32, lmax: 2, seed: 1}
  fitting_net: {neuron: [192, 192, 192], resnet_dt: false, activation_function: silu, precision: float32, seed: 1}

dpa1_plain:
  descriptor: {type: se_atten_v2, sel: 120, rcut: 6.0, rcut_smth: 0.5, neuron: [25, 50, 100], axis_neuron: 16,
    attn_layer: 0, seed: 1}
  fitting_net: &fitting {neuron: [240, 240, 240], resnet_dt: true, seed: 1}

dpa2:
  descriptor:
    type: dpa2
    repinit: {rcut: 6.0, rcut_smth: 0.5, nsel: 120, neuron: [25, 50, 100], axis_neuron: 12, use_three_body: true,
      three_body_sel: 48, three_body_rcut: 4.0, three_body_rcut_smth: 3.5}
    repformer: {rcut: 4.0, rcut_smth: 3.5, nsel: 48, nlayers: 3, g1_dim: 128, g2_dim: 32, update_g1_has_attn: false,
      update_g2_has_g1g1: false, update_g2_has_attn: false, update_style: res_residual, update_residual: 0.01}
    precision: float32
    seed: 1
  fitting_net: {<<: *fitting, precision: float32}

se_e2_a:
  descriptor: {type: se_e2_a, sel: [46, 92], rcut: 6.0, rcut_smth: 0.5, neuron: [25, 50, 100], axis_neuron: 16,
    type_one_side: true, seed: 1}
  fitting_net: *fitting

dpa3:
  descriptor: &dpa3
    type: dpa3
    repflow: &repflow {n_dim: 128, e_dim: 64, a_dim: 32, nlayers: 6, e_rcut: 6.0, e_rcut_smth: 5.3, e_sel: 120,
      a_rcut: 4.0, a_rcut_smth: 3.5, a_sel: 30, a_compress_rate: 1, a_compress_e_rate: 2, a_compress_use_split: true,
      smooth_edge_update: true, edge_init_use_dist: true, use_exp_switch: true}
    activation_function: "silut:10.0"
    precision: float32
    seed: 1
  fitting_net: &dpa3_fitting {<<: *fitting, activation_function: "silut:10.0", precision: float32}

dpa1_attention:
  descriptor: {type: dpa1, sel: 120, rcut: 6.0, rcut_smth: 0.5, neuron: [25, 50, 100], axis_neuron: 16,
    type_one_side: true, attn: 128, attn_layer: 2, temperature: 1.0, seed: 1}
  fitting_net: *fitting

dpa3_dynamic:
  descriptor: {<<: *dpa3, repflow: {<<: *repflow, e_sel: 1200, a_sel: 300, use_dynamic_sel: true}}
  fitting_net: *dpa3_fitting
