# Sourced after environment.sh. `install_vulkan` puts conda-forge's software driver, loader,
# validator and validation layers in .vulkan, and `use_vulkan` points this shell at them if they
# are there. Debian's driver is too old: it ends long loops early.
vulkan=$PWD/.vulkan

install_vulkan() {
    [ ! -d "$vulkan/loader" ] || return 0
    micromamba create --quiet --yes --prefix "$vulkan" --override-channels --channel conda-forge \
        'mesa-lavapipe>=26' spirv-tools libvulkan-loader vulkan-validation-layers
    # Only these may shadow the system's own. The layers need a newer C++ library than Debian's.
    mkdir -p "$vulkan/tools" "$vulkan/linked"
    ln -sf ../bin/spirv-val ../bin/spirv-dis ../bin/spirv-as "$vulkan/tools"
    for library in vulkan.so.1 VkLayer_khronos_validation.so stdc++.so.6 gcc_s.so.1; do
        ln -sf "../lib/lib$library" "$vulkan/linked"
    done
    mv "$vulkan/linked" "$vulkan/loader"
}

use_vulkan() {
    [ -d "$vulkan/loader" ] || return 0
    PATH=$vulkan/tools:$PATH
    export LD_LIBRARY_PATH="$vulkan/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    export VK_ICD_FILENAMES="$vulkan/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
    export VK_LAYER_PATH="$vulkan/share/vulkan/explicit_layer.d"
}
