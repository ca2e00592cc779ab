// Loads a model into this program's own memory, and writes each tensor to a file in FOLDER.
//
//     c++ -std=c++17 examples/load.cpp $(pkg-config --cflags --libs mega) -o load
//     ./load hf://HuggingFaceTB/SmolLM2-135M-Instruct tensors

#include <filesystem>
#include <fstream>
#include <iostream>
#include <mega.hpp>

int main(int argc, char **argv) try {
    if (argc != 3) {
        std::cerr << "usage: load SOURCE FOLDER\n";
        return 2;
    }
    mega::Loader loader;
    mega::Model model = loader.open(argv[1]);
    const std::vector<MegaTensorInfo> tensors = model.tensors();

    // An engine would give the addresses of its parameters, on the host or on a GPU.
    std::vector<std::vector<char>> buffers;
    std::vector<MegaRead> reads;
    for (const MegaTensorInfo &tensor : tensors) {
        reads.push_back({tensor.name, buffers.emplace_back(tensor.size).data(), tensor.size});
    }
    const bool verified = model.read(reads);
    for (const std::string &warning : loader.take_warnings()) std::cerr << "warning: " << warning << "\n";
    std::cout << "version " << model.version() << (verified ? ", verified\n" : ", not verified\n");

    // A tensor's name is not safe as that of a file, so the files are numbered.
    const std::filesystem::path folder = argv[2];
    std::filesystem::create_directories(folder);
    for (size_t number = 0; number < tensors.size(); number++) {
        const MegaTensorInfo &tensor = tensors[number];
        std::ofstream(folder / std::to_string(number), std::ios::binary).write(buffers[number].data(), tensor.size);
        std::cout << number << " " << tensor.name << " " << tensor.dtype;
        for (size_t dimension = 0; dimension < tensor.rank; dimension++) std::cout << " " << tensor.shape[dimension];
        std::cout << "\n";
    }
} catch (const mega::Error &error) {
    std::cerr << "error: " << error.what() << "\nhint: " << error.hint << "\n";
    return 1;
}
