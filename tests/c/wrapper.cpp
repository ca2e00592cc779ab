// Uses the classes of mega.hpp that the example does not. usage: wrapper SOURCE FILE
#include <cassert>
#include <cstring>
#include <iostream>
#include <mega.hpp>

int main(int, char **argv) {
    mega::Loader loader({{"MEGA_CONCURRENCY", "4"}, {"MEGA_CACHE_DIR", "own-cache"}});
    mega::Folder folder = loader.prefetch(argv[1]);
    mega::Source source(argv[1]);
    source.revision = folder.version();
    mega::Model opened = loader.open(source);
    mega::Model model = std::move(opened);
    assert(model.version() == folder.version() && !model.is_stale());

    const MegaTensorInfo tensor = model.tensors().back();
    std::vector<char> bytes(tensor.size);
    model.read(tensor.name, bytes.data(), bytes.size());
    mega::View view = model.view(tensor.name);
    assert(view.size() == bytes.size() && std::memcmp(view.data(), bytes.data(), bytes.size()) == 0);

    mega::File file = loader.open_file(argv[2]);
    std::string text(file.size(), ' ');
    file.read(0, text.data(), text.size());
    std::cout << folder.path() << "\n" << text << "\n";
    try {
        model.view("absent");
        assert(false);
    } catch (const mega::Error &error) {
        assert(error.kind == MEGA_ERROR_KIND_NOT_FOUND && std::strstr(error.what(), "absent") && !error.hint.empty());
    }
}
