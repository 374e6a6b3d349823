use backends::{Block, DeviceModel, Image};
use fake_driver::{Driver, Window, block_header};
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_GET_ID;

use fake_driver::rigs::{image_of, ring};

#[test]
fn after_a_call_a_polled_device_wants_no_kick_until_it_has_had_the_promised_one() {
    for is_polled in [true, false] {
        let (window, file) = (Window::default(), image_of(&[0; 4096]));
        let mut driver = Driver::new(&window, 8);
        let mut block = Block::new(Image::open(file.path(), false).unwrap(), 1).unwrap();
        block.start(0, ring(&driver).polled(is_polled), 0).unwrap();
        let request = [window.readable(&block_header(VIRTIO_BLK_T_GET_ID, 0)), window.writable(21)];
        driver.want_call(true);
        driver.add(&request);
        block.work().unwrap();
        assert_eq!((driver.calls(), driver.take_all().len()), (1, 1));
        driver.want_call(false);
        driver.add(&request);
        assert_eq!(driver.must_kick(), !is_polled);
        block.work().unwrap();
        driver.add(&request);
        assert!(driver.must_kick());
    }
}
